"""The `backstay` command. It may import anything, and nothing imports it.

`program` declares the commands, and the modules that it names hold them. All that is printed goes through
`printing`. rich, prompt_toolkit and the sandbox are imported only when they are needed.
"""

from backstay.cli.program import main

__all__ = ["main"]
