-- The model requests that still count against a limit on requests a minute.
CREATE TABLE model_requests (
    bucket     TEXT NOT NULL,
    request_id TEXT NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (bucket, request_id)
) WITHOUT ROWID;
CREATE INDEX model_requests_in_bucket ON model_requests (bucket, expires_at);
CREATE INDEX model_requests_by_expiry ON model_requests (expires_at);

-- How far each schedule has got. Its inputs stay in the registry.
CREATE TABLE schedules (
    crew_id         TEXT NOT NULL,
    name            TEXT NOT NULL,
    cron            TEXT NOT NULL,
    timezone        TEXT NOT NULL,
    removed         INTEGER NOT NULL,
    next_at         DOUBLE PRECISION,  -- NULL until a process that has the schedule works it out from the present
    last_at         DOUBLE PRECISION,
    last_action_id  TEXT,
    last_skipped_at DOUBLE PRECISION,
    PRIMARY KEY (crew_id, name)
);
