"""The journal: entries, the `Store` that keeps them, and its SQLite and PostgreSQL forms. It imports only `core`."""
