-- The lines of the accounting logs. They outlast a job's row, which forgets each run but the last.
CREATE TABLE accounting (
    serial INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    line TEXT NOT NULL,
    tasks TEXT NOT NULL -- indices joined by commas: the line, about `12[]`, stands for one about each
);
CREATE INDEX accounting_by_time ON accounting (at);
