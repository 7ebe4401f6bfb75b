"""Files that a client sends ahead of the run that uses them."""
