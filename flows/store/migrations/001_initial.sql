CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- These two have the shape that CrewAI's SQLiteFlowPersistence reads. A job has one row in flow_states.
CREATE TABLE flow_states (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    flow_uuid   TEXT NOT NULL,
    method_name TEXT NOT NULL,
    timestamp   TEXT NOT NULL,
    -- A large state without its output. It comes first, as SQLite reads through all that is before a column.
    brief_json  TEXT,
    state_json  TEXT NOT NULL
);
CREATE UNIQUE INDEX idx_flow_states_uuid ON flow_states (flow_uuid);
CREATE TABLE pending_feedback (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    flow_uuid    TEXT NOT NULL UNIQUE,
    context_json TEXT NOT NULL,
    state_json   TEXT NOT NULL,
    created_at   TEXT NOT NULL
);

-- An index over flow_states. State ids sort by time. A row without a state is the tombstone of an archived job.
CREATE TABLE jobs (
    action_id TEXT PRIMARY KEY,
    state_id  TEXT NOT NULL UNIQUE,
    crew_id   TEXT NOT NULL,
    status    TEXT NOT NULL,
    phase     TEXT NOT NULL,
    deadline  DOUBLE PRECISION,
    fence     INTEGER NOT NULL,
    revision  INTEGER NOT NULL,
    -- When a question with a timeout is to go on unanswered.
    answer_due DOUBLE PRECISION,
    forked_from    TEXT,
    prunable_since DOUBLE PRECISION  -- when it ended; NULL while it runs, and once it is pruned
);
CREATE INDEX jobs_by_crew ON jobs (crew_id, state_id);
CREATE INDEX jobs_by_status ON jobs (status, state_id);
CREATE INDEX jobs_by_phase ON jobs (phase, state_id);
CREATE INDEX jobs_by_answer_due ON jobs (answer_due) WHERE answer_due IS NOT NULL;
CREATE INDEX jobs_by_deadline ON jobs (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX jobs_by_source ON jobs (forked_from) WHERE forked_from IS NOT NULL;
CREATE INDEX jobs_to_prune ON jobs (prunable_since, state_id) WHERE prunable_since IS NOT NULL;

-- The jobs that have listed an effect as uncertain. With a business key there may be several.
CREATE TABLE doubts (state_id TEXT NOT NULL, receipt_id TEXT NOT NULL, PRIMARY KEY (state_id, receipt_id)) WITHOUT ROWID;
CREATE INDEX doubts_by_receipt ON doubts (receipt_id);

CREATE TABLE inputs (state_id TEXT PRIMARY KEY, input_json TEXT NOT NULL);

CREATE TABLE events (
    state_id  TEXT NOT NULL,
    sequence  INTEGER NOT NULL,
    name      TEXT NOT NULL,
    time      TEXT NOT NULL,
    data_json TEXT NOT NULL,
    PRIMARY KEY (state_id, sequence)
);

CREATE TABLE journal (
    state_id    TEXT NOT NULL,
    began       INTEGER NOT NULL,
    ended       INTEGER,
    key         TEXT NOT NULL,
    kind        TEXT NOT NULL,
    name        TEXT NOT NULL,
    status      TEXT NOT NULL,
    repeatable  INTEGER NOT NULL,
    attempt     INTEGER NOT NULL,
    replays     INTEGER NOT NULL,
    ref         TEXT,
    started_at  DOUBLE PRECISION NOT NULL,
    finished_at DOUBLE PRECISION,
    body_json   TEXT NOT NULL,
    PRIMARY KEY (state_id, began)
);
CREATE INDEX journal_by_task ON journal (ref) WHERE kind = 'task';

-- When a crew's kickoff outputs were last reset. Its earlier tasks can no longer be replayed.
CREATE TABLE output_resets (crew_id TEXT PRIMARY KEY, time DOUBLE PRECISION NOT NULL);

CREATE TABLE tokens (
    name       TEXT PRIMARY KEY,
    token_hash TEXT NOT NULL UNIQUE,
    roles_json TEXT NOT NULL,
    crews_json TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL
);

-- The stop switch. An empty crew id is every crew, and only a cooling-off time has an end.
CREATE TABLE pauses (
    crew_id  TEXT PRIMARY KEY,
    actor    TEXT NOT NULL,
    began_at DOUBLE PRECISION NOT NULL,
    ends_at  DOUBLE PRECISION
);
CREATE TABLE failure_streaks (crew_id TEXT PRIMARY KEY, failures INTEGER NOT NULL);

CREATE TABLE counters (
    crew_id TEXT NOT NULL,
    name    TEXT NOT NULL,
    label   TEXT NOT NULL,
    shard   INTEGER NOT NULL,
    total   DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (crew_id, name, label, shard)
) WITHOUT ROWID;

-- Both databases have this table, so that an entry is written with the change that it tells of.
CREATE TABLE audit (
    entry_id  TEXT PRIMARY KEY,
    time      DOUBLE PRECISION NOT NULL,
    actor     TEXT NOT NULL,
    action    TEXT NOT NULL,
    action_id TEXT,
    crew_id   TEXT,
    subject   TEXT
);
CREATE INDEX audit_of_job ON audit (action_id, entry_id);
CREATE TRIGGER audit_no_update BEFORE UPDATE ON audit BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END;
CREATE TRIGGER audit_no_delete BEFORE DELETE ON audit BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END;
