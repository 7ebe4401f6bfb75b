"""The settings files, and the trust that a project's settings need."""
