"""Converts Word, Excel and PowerPoint files and notebooks to text. All of this blocks, and none of it does I/O."""
