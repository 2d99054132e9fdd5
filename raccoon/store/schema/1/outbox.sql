-- One row for each message and recipient, until it is delivered.
CREATE TABLE outbox (
    token TEXT NOT NULL UNIQUE, -- names its receipt, and makes its Message-ID
    recipient TEXT NOT NULL,
    subject TEXT NOT NULL,
    body TEXT NOT NULL,
    queued_at REAL NOT NULL,
    due_at REAL DEFAULT 0, -- null once refused outright: then it waits for a reload
    trouble TEXT NOT NULL DEFAULT ''
);
CREATE INDEX outbox_by_due_time ON outbox (due_at);
CREATE INDEX outbox_by_age ON outbox (queued_at);

-- An array is mailed about once for each kind of event, however many tasks it has.
CREATE TABLE mailed_arrays (
    number INTEGER NOT NULL,
    event TEXT NOT NULL,
    PRIMARY KEY (number, event)
) WITHOUT ROWID;
CREATE TRIGGER forget_mailed_array AFTER DELETE ON submissions BEGIN
    DELETE FROM mailed_arrays WHERE number = old.number;
END;
