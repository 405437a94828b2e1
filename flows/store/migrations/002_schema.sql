-- From format 1 (release 0.1.0) to format 2.

-- The format that a record was written in, which decides the rules by which it is replayed.
ALTER TABLE journal ADD COLUMN format INTEGER NOT NULL DEFAULT 1;

-- Which crew a state in the users' own @persist stores belongs to. The key is a hash of the store and the state's id.
CREATE TABLE state_owners (state_key TEXT PRIMARY KEY, crew_id TEXT NOT NULL);

-- Why a job waits in memory. It is in the index so that a held job whose process has died can be found.
ALTER TABLE jobs ADD COLUMN held TEXT;
CREATE INDEX jobs_held ON jobs (action_id) WHERE held IS NOT NULL;

-- What jobs wait for. This replaces jobs.answer_due, which is left unused: dropping it would rewrite the table.
CREATE TABLE waits (
    state_id    TEXT NOT NULL,
    key         TEXT NOT NULL,
    kind        TEXT NOT NULL,
    due_at      DOUBLE PRECISION,
    settled_at  DOUBLE PRECISION,
    result_json TEXT,
    PRIMARY KEY (state_id, key)
);
CREATE INDEX waits_due ON waits (due_at) WHERE due_at IS NOT NULL AND settled_at IS NULL;
DROP INDEX jobs_by_answer_due;

-- Endings and waits, for other systems. `sequence` is NULL until a reader numbers the entry.
CREATE TABLE outbox (
    id       INTEGER PRIMARY KEY,
    sequence INTEGER,
    state_id TEXT NOT NULL,
    type     TEXT NOT NULL,
    time     DOUBLE PRECISION NOT NULL,
    job_json TEXT
);
CREATE INDEX outbox_in_order ON outbox (sequence, id);
CREATE INDEX outbox_of_job ON outbox (state_id);

-- The version of the registry entry that a job runs on.
ALTER TABLE jobs ADD COLUMN version TEXT;
