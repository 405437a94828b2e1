-- 1 while a job has ended with effects that it could not undo, which the inbox lists.
ALTER TABLE jobs ADD COLUMN undo_incomplete INTEGER NOT NULL DEFAULT 0;
CREATE INDEX jobs_with_undo_incomplete ON jobs (state_id) WHERE undo_incomplete = 1;
