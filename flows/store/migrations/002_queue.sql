-- What decides a job's place in the queue. An empty key is none.
ALTER TABLE jobs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN caller TEXT NOT NULL DEFAULT '';
ALTER TABLE jobs ADD COLUMN concurrency_key TEXT NOT NULL DEFAULT '';

-- A session's jobs are numbered from 1 as they are admitted. All but the one whose turn it is are blocked.
ALTER TABLE jobs ADD COLUMN session_id TEXT;
ALTER TABLE jobs ADD COLUMN session_turn INTEGER;
ALTER TABLE jobs ADD COLUMN blocked INTEGER NOT NULL DEFAULT 0;
CREATE INDEX jobs_by_session ON jobs (crew_id, session_id, session_turn) WHERE session_id IS NOT NULL;
CREATE INDEX jobs_open_in_session ON jobs (crew_id, session_id, blocked, session_turn)
    WHERE session_id IS NOT NULL AND status = 'running';

-- Appending nothing to the phase keeps a query from choosing jobs_by_phase, and so from sorting the whole queue.
CREATE INDEX jobs_in_queue ON jobs (blocked, crew_id, priority DESC, caller, concurrency_key, state_id)
    WHERE phase || '' = 'queued';

-- Rows that writes of different jobs update, in order to run one after the other.
CREATE TABLE locks (name TEXT PRIMARY KEY) WITHOUT ROWID;
