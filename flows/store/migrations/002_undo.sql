-- 1 once the job is to be undone, which tells it from other queued jobs.
ALTER TABLE jobs ADD COLUMN compensating INTEGER NOT NULL DEFAULT 0;
