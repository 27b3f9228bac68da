"""The embedded store, on one SQLite file that one process owns. `schema` is the file's format."""
