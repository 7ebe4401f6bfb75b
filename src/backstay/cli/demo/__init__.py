"""The demo: a small shop with a scripted model."""
