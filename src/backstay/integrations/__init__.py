"""Integrations with open standards. Each part imports its own library, so nothing is loaded here."""
