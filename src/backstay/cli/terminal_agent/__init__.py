"""The built-in agent that works in a folder, and its chat."""
