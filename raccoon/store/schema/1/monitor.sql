-- Hosts that a source reports but the settings do not list.
CREATE TABLE monitored_hosts (
    name TEXT PRIMARY KEY,
    up INTEGER NOT NULL,
    reason TEXT NOT NULL,
    address TEXT NOT NULL,
    reported_at REAL NOT NULL -- as of its last change of state
);
