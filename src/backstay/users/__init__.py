"""The people who may use the server, and what follows when one is revoked."""
