"""Ways in and out through other people's standards. Each part imports its own library, so nothing is loaded here."""
