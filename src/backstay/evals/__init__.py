"""Trying an agent on cases without any effect on the world, and comparing two agents."""
