CREATE TABLE reservations (
    name TEXT PRIMARY KEY,
    terms TEXT NOT NULL
);
