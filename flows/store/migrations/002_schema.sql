-- From format 1 (release 0.1.0) to format 2.

-- The format that a record was written in, which decides the rules by which it is replayed.
ALTER TABLE journal ADD COLUMN format INTEGER NOT NULL DEFAULT 1;

-- Which crew a state in the users' own @persist stores belongs to. The key is a hash of the store and the state's id.
CREATE TABLE state_owners (state_key TEXT PRIMARY KEY, crew_id TEXT NOT NULL);

-- Why a job waits in memory. It is in the index so that a held job whose process has died can be found.
ALTER TABLE jobs ADD COLUMN held TEXT;
CREATE INDEX jobs_held ON jobs (action_id) WHERE held IS NOT NULL;
