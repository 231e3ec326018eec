-- A list of rows for a person to label. Key: (log_id, number).
CREATE TABLE reviews (
    log_id      INTEGER NOT NULL,
    number      INTEGER NOT NULL,
    run_id      TEXT NOT NULL,          -- the head that the rows were chosen for
    purpose     TEXT NOT NULL,          -- general, accuracy, policy or training
    cut         DOUBLE NOT NULL,        -- a row's chance of being drawn is cut * its priority
    looks       INTEGER NOT NULL,       -- how often the person could see a result and stop
    author      TEXT NOT NULL,
    created_at  TIMESTAMP NOT NULL
);

-- Every row that a review could draw. A review for training draws nothing at random, and has none.
-- Key: (log_id, number, seq).
CREATE TABLE review_frames (
    log_id    INTEGER NOT NULL,
    number    INTEGER NOT NULL,
    seq       BIGINT NOT NULL,
    priority  DOUBLE NOT NULL
);

-- The rows that a review lists, in order. Key: (log_id, number, position).
CREATE TABLE review_rows (
    log_id    INTEGER NOT NULL,
    number    INTEGER NOT NULL,
    position  INTEGER NOT NULL,
    seq       BIGINT NOT NULL,
    cut       DOUBLE NOT NULL,          -- the review's cut if the person stops after this row
    status    TEXT NOT NULL,            -- waiting, labelled or skipped
    answer    TEXT,
    recorded  BOOLEAN NOT NULL          -- false until the answer has become a correction
);

-- The review that a correction came from.
ALTER TABLE outcomes ADD COLUMN review INTEGER;

-- Each set of rows on which a risk limit was tested, whether or not a threshold qualified.
CREATE TABLE risk_tests (
    log_id       INTEGER NOT NULL,
    last_seq     BIGINT,                -- the newest logged row; NULL for labelled data
    data_sha256  TEXT NOT NULL,
    max_risk     DOUBLE NOT NULL,
    created_at   TIMESTAMP NOT NULL
);
