-- What jobs are filtered and summed by. Times are whole milliseconds, which both databases divide alike.
ALTER TABLE jobs ADD COLUMN created_ms INTEGER;
ALTER TABLE jobs ADD COLUMN ended_ms INTEGER;
ALTER TABLE jobs ADD COLUMN failure_class TEXT;
-- NULL if the cost of some model call is unknown.
ALTER TABLE jobs ADD COLUMN cost DOUBLE PRECISION;

CREATE TABLE tags (
    state_id TEXT NOT NULL,
    name     TEXT NOT NULL,
    value    TEXT NOT NULL,
    PRIMARY KEY (state_id, name)
) WITHOUT ROWID;
CREATE INDEX tags_by_value ON tags (name, value, state_id);
