"""Agents that are kept in the store, and the catalog of parts that they are made of."""
