-- Hash-chained and append-only, one row for each change to a log. Key: (log_id, number).
CREATE TABLE audit_events (
    log_id         INTEGER NOT NULL,
    number         BIGINT NOT NULL,
    kind           TEXT NOT NULL,
    time           TIMESTAMP NOT NULL,
    link           BIGINT NOT NULL,     -- the last decision record that the chain covers so far
    details        TEXT NOT NULL,       -- JSON: what happened, with no state or subject
    changes        TEXT NOT NULL,       -- JSON: the digests of the changed rows, before and after
    previous_hash  TEXT NOT NULL,
    hash           TEXT NOT NULL
);

-- The upgrade ends by giving each log a baseline event, which covers the rows of these tables.
INSERT INTO workspace
SELECT 'unchained:' || name, ''
FROM unnest([
    'logs', 'outcomes', 'options', 'policies', 'promotions', 'runs', 'tombstones', 'gold',
    'evaluations', 'results', 'validations', 'reviews', 'review_frames', 'review_rows'
]) AS tables(name)
WHERE EXISTS (FROM logs);
