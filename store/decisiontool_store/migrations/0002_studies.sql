-- The states of a labelled data set that runs were trained on, as hashes, so that an evaluation can
-- say when it meets one. Key: (data_sha256, state_id).
CREATE TABLE labelled_states (
    data_sha256  TEXT NOT NULL,         -- as in runs
    state_id     TEXT NOT NULL
);

-- A sweep as it last ran. It holds no figure: those follow from its cells' runs and results.
CREATE TABLE studies (
    name        TEXT PRIMARY KEY,
    definition  TEXT NOT NULL,          -- JSON: the study file, after flags
    cells       TEXT NOT NULL,          -- JSON: each cell's coordinates, log, run and failure
    splits      TEXT NOT NULL,          -- JSON: by draw, the hash of each split that it names
    ran_at      TIMESTAMP NOT NULL
);
