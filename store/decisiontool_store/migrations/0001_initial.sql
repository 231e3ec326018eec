-- Times are UTC. Large tables carry no primary key, because DuckDB's index makes bulk inserts
-- slow; their writers keep the stated key unique with an anti-join, under the workspace lock.

CREATE TABLE logs (
    log_id      INTEGER PRIMARY KEY,
    name        TEXT NOT NULL,
    simulated   BOOLEAN NOT NULL,
    settings    TEXT NOT NULL,          -- JSON: how it was simulated, or per-log rules
    created_at  TIMESTAMP NOT NULL
);

-- Ids are never reused, so a removed log can't lend its history to a later one.
CREATE SEQUENCE log_ids;

CREATE TABLE workspace (
    key    TEXT PRIMARY KEY,
    value  TEXT NOT NULL
);

-- The only place that holds a state, so that erasing one is deleting one row.
-- Key: state_id.
CREATE TABLE states (
    state_id  TEXT NOT NULL,            -- hash of the content
    content   TEXT NOT NULL,            -- JSON: a string, or an object that may name media
    salt      UUID NOT NULL DEFAULT uuid()  -- for audit hashes; goes when the state goes
);

-- Each distinct question as it was asked. Key: question_id.
CREATE TABLE questions (
    question_id   TEXT NOT NULL,        -- hash of the other columns
    kind          TEXT NOT NULL,        -- choice, noul, score or independent
    instructions  TEXT NOT NULL,        -- JSON
    option_ids    TEXT[] NOT NULL,      -- in the order offered; the labels, if independent
    descriptions  TEXT NOT NULL         -- JSON list, one entry for each option
);

-- An option's id is the name under which it was first seen, and never changes.
-- Key: (log_id, question, option_id).
CREATE TABLE options (
    log_id       INTEGER NOT NULL,
    question     TEXT NOT NULL,
    option_id    TEXT NOT NULL,
    name         TEXT NOT NULL,
    description  TEXT,                  -- JSON; for questions that give the option none
    usual        BOOLEAN NOT NULL,      -- false if only requests to decide ever offered it
    added_at     TIMESTAMP NOT NULL,
    retired_at   TIMESTAMP,
    merged_into  TEXT
);

-- One row for each field: a question, or one label of an independent question.
-- Key: (log_id, id, question, label).
CREATE TABLE interactions (
    seq             BIGINT NOT NULL,    -- order of arrival, unique in the workspace
    log_id          INTEGER NOT NULL,
    id              TEXT NOT NULL,
    question        TEXT NOT NULL,
    label           TEXT NOT NULL,      -- '' unless the question is independent
    question_id     TEXT NOT NULL,
    state_id        TEXT,               -- NULL once erased
    action          TEXT,               -- the option really taken; NULL while deferred or shadowed
    propensity      DOUBLE,             -- NULL when unknown
    recommendation  TEXT,               -- the head's own pick
    route           TEXT,               -- act, defer or shadow; NULL when another system decided
    run_id          TEXT,               -- the head that recommended
    weight          DOUBLE NOT NULL,
    time            TIMESTAMP,
    received_at     TIMESTAMP NOT NULL,
    group_id        TEXT,
    subject         TEXT,
    meta            TEXT,               -- JSON
    CHECK (propensity IS NULL OR (propensity > 0 AND propensity <= 1)),
    CHECK (route IS DISTINCT FROM 'defer' OR propensity IS NULL),
    CHECK (weight > 0 AND isfinite(weight))
);

-- Append-only. An event may arrive before its interaction. It is then kept as it was written, and
-- its question, label and options are replaced by their ids once the interaction is there.
CREATE TABLE outcomes (
    arrival      BIGINT NOT NULL,       -- order of arrival, unique in the workspace
    log_id       INTEGER NOT NULL,
    id           TEXT NOT NULL,
    question     TEXT NOT NULL,
    label        TEXT NOT NULL,
    outcome      BOOLEAN,
    correction   TEXT,
    action       TEXT,                  -- set when the action taken was not the one logged
    judged       TEXT,                  -- the action that the outcome is about
    status       TEXT NOT NULL,         -- matched, early or mismatched; only the first counts
    inferred     BOOLEAN NOT NULL,      -- follows from a rule; any reported outcome beats it
    event_time   TIMESTAMP,             -- NULL loses to every known time
    time_stated  BOOLEAN NOT NULL,      -- false when event_time is only the receipt time
    received_at  TIMESTAMP NOT NULL
);

-- Data sets' labels, apart from the log. Key: (log_id, split, id, question, label).
CREATE TABLE gold (
    log_id       INTEGER NOT NULL,
    split        TEXT NOT NULL,         -- 'logged' for the labels of the log's own interactions
    position     BIGINT NOT NULL,
    id           TEXT NOT NULL,
    question     TEXT NOT NULL,
    label        TEXT NOT NULL,
    question_id  TEXT NOT NULL,
    state_id     TEXT,
    answer       TEXT NOT NULL,
    soft_target  DOUBLE[]               -- in option order, where the data set has one
);

-- Blocks the re-import of what was erased.
CREATE TABLE tombstones (
    log_id     INTEGER NOT NULL,
    scope      TEXT NOT NULL,           -- id or subject
    digest     TEXT NOT NULL,
    erased_at  TIMESTAMP NOT NULL
);

-- Every head is a run. The row is written last, so a half-written run is never offered.
CREATE TABLE runs (
    run_id          TEXT PRIMARY KEY,
    number          BIGINT NOT NULL,    -- order of creation
    log_id          INTEGER NOT NULL,
    name            TEXT NOT NULL,
    kind            TEXT NOT NULL,      -- start, train, labels, correct or import
    parent_id       TEXT,
    learner         TEXT,
    profile         TEXT NOT NULL,
    settings        TEXT NOT NULL,      -- JSON: the profile after flags
    seed            BIGINT,
    n               BIGINT NOT NULL,
    steps           BIGINT NOT NULL,
    selected_step   BIGINT NOT NULL,
    outcome_cutoff  BIGINT,             -- the last outcomes.arrival that the run could see
    data_sha256     TEXT,
    weights_sha256  TEXT NOT NULL,
    provenance      TEXT NOT NULL,      -- JSON: command, versions, commit, device
    diagnostics     TEXT NOT NULL,      -- JSON
    seconds         DOUBLE NOT NULL,
    created_at      TIMESTAMP NOT NULL
);

-- The rows that a run used, those of its ancestors included.
CREATE TABLE run_rows (
    run_id  TEXT NOT NULL,
    seq     BIGINT NOT NULL,
    role    TEXT NOT NULL,              -- train, select, calibrate or fold
    fold    INTEGER
);

CREATE TABLE checkpoints (
    run_id       TEXT NOT NULL,
    fold         INTEGER,
    step         BIGINT NOT NULL,
    criterion    DOUBLE NOT NULL,
    loss         DOUBLE NOT NULL,
    diagnostics  TEXT NOT NULL          -- JSON
);

CREATE TABLE evaluations (
    evaluation_id  TEXT PRIMARY KEY,
    number         BIGINT NOT NULL,
    log_id         INTEGER,             -- NULL for predictions judged in a workspace with no log
    run_id         TEXT,                -- NULL for another model's predictions
    step           BIGINT,
    name           TEXT NOT NULL,       -- of the head or of the predictions
    split          TEXT NOT NULL,
    kind           TEXT NOT NULL,       -- labelled or off-policy
    data_sha256    TEXT NOT NULL,
    n              BIGINT NOT NULL,
    summary        TEXT NOT NULL,       -- JSON; a cache of what follows from the results
    created_at     TIMESTAMP NOT NULL
);

-- Figures are DOUBLE because float32 confidences tie at 1.0.
CREATE TABLE results (
    evaluation_id  TEXT NOT NULL,
    position       BIGINT NOT NULL,
    id             TEXT NOT NULL,
    question       TEXT NOT NULL,
    label          TEXT NOT NULL,
    question_id    TEXT NOT NULL,
    state_id       TEXT,
    logits         FLOAT[] NOT NULL,
    predicted      TEXT NOT NULL,
    gold           TEXT,
    confidence     DOUBLE NOT NULL,
    margin         DOUBLE NOT NULL,
    entropy        DOUBLE NOT NULL,     -- over ln K, so from 0 to 1
    correct        DOUBLE,              -- 0 or 1; an estimate when off-policy
    brier          DOUBLE,
    nll            DOUBLE,
    action         TEXT,
    propensity     DOUBLE,
    outcome        BOOLEAN,
    weight         DOUBLE,
    defer_logit    FLOAT,
    auxiliary      MAP(TEXT, FLOAT[])
);

-- Immutable. Key: (log_id, version).
CREATE TABLE policies (
    log_id      INTEGER NOT NULL,
    version     INTEGER NOT NULL,
    name        TEXT NOT NULL,
    run_id      TEXT,                   -- the head that it was fitted for
    rules       TEXT NOT NULL,          -- JSON
    evidence    TEXT NOT NULL,          -- JSON
    author      TEXT NOT NULL,
    reason      TEXT NOT NULL,
    created_at  TIMESTAMP NOT NULL
);

-- Append-only; a log's newest row names its live head and policy.
CREATE TABLE promotions (
    log_id          INTEGER NOT NULL,
    number          INTEGER NOT NULL,
    run_id          TEXT,               -- NULL for the untrained head
    policy_version  INTEGER,
    restores        INTEGER,            -- for a rollback, the promotion that it returns to, or 0
    author          TEXT NOT NULL,
    reason          TEXT NOT NULL,
    created_at      TIMESTAMP NOT NULL
);

-- Hash-chained, one link for each decided field. Key: (log_id, link).
CREATE TABLE audit (
    log_id          INTEGER NOT NULL,
    link            BIGINT NOT NULL,
    token           TEXT NOT NULL,      -- of the decision, so that draining it twice adds nothing
    id              TEXT NOT NULL,
    question        TEXT NOT NULL,
    label           TEXT NOT NULL,
    question_id     TEXT NOT NULL,
    state_digest    TEXT NOT NULL,      -- salted
    run_id          TEXT NOT NULL,
    weights_sha256  TEXT NOT NULL,
    policy_version  INTEGER NOT NULL,
    probabilities   DOUBLE[] NOT NULL,  -- DOUBLE, so that a replay is exact
    confidence      DOUBLE NOT NULL,
    threshold       DOUBLE,
    rule            TEXT NOT NULL,
    route           TEXT NOT NULL,
    action          TEXT,
    propensity      DOUBLE,
    auxiliary       TEXT NOT NULL,      -- JSON
    decided_at      TIMESTAMP NOT NULL,
    previous_hash   TEXT NOT NULL,
    hash            TEXT NOT NULL
);
