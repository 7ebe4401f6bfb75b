"""The `backstay` command. It uses only Backstay's public API, and no other package imports it.

`command_table` lists the commands, `commands/` holds them, and `program` runs one. `config/` reads the settings files,
`terminal_agent/` is the built-in agent with its chat, and `demo/` is the demo. All output goes through `console`.
rich, prompt_toolkit and the sandbox are imported only when they are needed.
"""

from backstay.cli.program import main

__all__ = ["main"]
