"""The settings file: its schema, one module per subject, and how it is read."""
