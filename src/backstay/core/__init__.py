"""Definitions and values, such as agents, tools, messages and errors. It does no I/O and imports no other package."""
