"""Converts Word, Excel and PowerPoint files, notebooks and web pages to text. All of this blocks."""
