"""Erases all that is stored about a person, and expires old threads."""
