"""Secrets that are kept for a caller, such as the tokens of an MCP server. They are encrypted in the store."""
