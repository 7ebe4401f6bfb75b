"""What operators need: the health of the queue, metrics, the errors of tools, and changes to many runs at once."""
