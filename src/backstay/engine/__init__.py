"""The engine: it accepts runs, decides which process drives them, and answers questions about them."""
