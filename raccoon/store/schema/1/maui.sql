-- The jobs and nodes that Maui may have loaded. It forgets none unless told, so each stays until it has been.
CREATE TABLE maui_loaded (
    kind TEXT NOT NULL, -- job or node
    name TEXT NOT NULL,
    form TEXT NOT NULL, -- what Maui cannot change without loading it again
    PRIMARY KEY (kind, name)
) WITHOUT ROWID;

-- The names that have taken a place in one of Maui's fixed tables.
CREATE TABLE maui_words (
    kind TEXT NOT NULL,
    word TEXT NOT NULL,
    PRIMARY KEY (kind, word)
) WITHOUT ROWID;
