"""The chat's input line, with its history. This module is slow to import."""

import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import Completer, ThreadedCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from backstay.stores import data_folder, display_name
from backstay.text import redact


class _RedactedHistory(FileHistory):
    """A history file that holds no secrets."""

    def store_string(self, string: str) -> None:
        super().store_string(redact(string))


def reader(store: Path | str, completer: Completer) -> Callable[[str], str]:
    """Return a function that reads one message, given the text to start with.

    Each store has a history of its own. It is kept in the data folder, which no sandbox shows.
    """
    folder = data_folder() / "history"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = display_name(store) if isinstance(store, str) else store.absolute()
    history = _RedactedHistory(folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:16])
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](
        history=history,
        key_bindings=keys,
        completer=ThreadedCompleter(completer),
        reserve_space_for_menu=5,
        output=create_output(sys.stderr),
    )
    return lambda typed: session.prompt([("bold", "\n> ")], default=typed)
