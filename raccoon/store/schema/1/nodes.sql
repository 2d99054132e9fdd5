CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    number INTEGER NOT NULL,
    facts TEXT, -- as last measured
    drained TEXT NOT NULL -- why, or empty
);
