"""The SQLite database. Only the wiki thread writes to it."""
