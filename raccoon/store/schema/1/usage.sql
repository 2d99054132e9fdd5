-- Charged processor-seconds. These outlive the jobs, so that no allocation or order needs the history.
CREATE TABLE project_use (
    project TEXT NOT NULL,
    hour INTEGER NOT NULL, -- since 1970
    seconds REAL NOT NULL,
    PRIMARY KEY (hour, project)
) WITHOUT ROWID;

CREATE TABLE faded_use (
    project TEXT NOT NULL, -- empty for none
    user TEXT NOT NULL,
    seconds REAL NOT NULL,
    as_of REAL NOT NULL,
    PRIMARY KEY (project, user)
) WITHOUT ROWID;
