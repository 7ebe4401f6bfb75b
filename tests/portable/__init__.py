"""The tests that also run on Windows and macOS. They need nothing but Python, and start few processes."""
