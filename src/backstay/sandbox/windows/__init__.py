"""What the sandbox and undo do differently on Windows. These modules can be imported only there."""
