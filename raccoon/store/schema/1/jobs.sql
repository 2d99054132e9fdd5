-- AUTOINCREMENT keeps a number from coming back once its job has left the history.
CREATE TABLE submissions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    uid INTEGER NOT NULL,
    owner TEXT NOT NULL,
    request TEXT NOT NULL,
    submitted_at REAL NOT NULL,
    token TEXT
);
CREATE UNIQUE INDEX submissions_by_token ON submissions (uid, token) WHERE token IS NOT NULL;

-- A user's jobs mostly share one environment, which is far larger than the rest of a job.
CREATE TABLE environments (
    digest BLOB PRIMARY KEY,
    variables TEXT NOT NULL
);

CREATE TABLE payloads (
    number INTEGER PRIMARY KEY,
    argv TEXT NOT NULL,
    environment BLOB NOT NULL,
    umask INTEGER NOT NULL,
    script BLOB
);
CREATE INDEX payloads_by_environment ON payloads (environment);

-- The tasks of an array that were altered together share one.
CREATE TABLE altered_requests (
    id INTEGER PRIMARY KEY,
    number INTEGER NOT NULL,
    altered TEXT NOT NULL
);
CREATE INDEX altered_requests_by_job ON altered_requests (number);

CREATE TABLE jobs (
    number INTEGER NOT NULL,
    task INTEGER NOT NULL, -- -1 outside an array
    live INTEGER NOT NULL DEFAULT 1,
    altered_request INTEGER, -- null until its request differs from the submission's
    state TEXT NOT NULL,
    reason TEXT NOT NULL,
    hold TEXT NOT NULL,
    awaits_dependencies INTEGER NOT NULL,
    attempt INTEGER NOT NULL DEFAULT 0,
    shares TEXT,
    started_at REAL,
    ended_at REAL,
    suspended_by TEXT NOT NULL DEFAULT '',
    suspended_at REAL,
    suspended_seconds REAL NOT NULL DEFAULT 0,
    outcome TEXT,
    exit_code INTEGER,
    signal INTEGER,
    cpu_seconds REAL NOT NULL DEFAULT 0,
    peak_memory_bytes INTEGER NOT NULL DEFAULT 0,
    wall_seconds REAL NOT NULL DEFAULT 0,
    PRIMARY KEY (number, task)
) WITHOUT ROWID;
CREATE INDEX live_jobs ON jobs (number, task) WHERE live;
CREATE INDEX finished_jobs ON jobs (ended_at) WHERE NOT live;
CREATE INDEX unsuccessful_jobs ON jobs (number, task) WHERE NOT live AND state != 'completed';

CREATE TABLE events (
    number INTEGER NOT NULL,
    task INTEGER NOT NULL,
    at REAL NOT NULL,
    event TEXT NOT NULL,
    detail TEXT NOT NULL
);
CREATE INDEX events_by_job ON events (number, task);
