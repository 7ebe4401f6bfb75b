"""Completes commands, the names of models and `@` paths on the chat's input line. This module is slow to import."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from backstay.cli.terminal_agent.server_menu import ServerMenu
from backstay.text import printable

_MAX_OFFERED = 100
_MAX_SEARCHED = 20_000
_SKIPPED = ("node_modules", "venv", "__pycache__")
_MENTION = re.compile(r'(?:^|[\s(])@("[^"]*|[^\s"]*)$')


class ChatCompleter(Completer):
    """Paths are completed in `folder`, and not at all if it is None. `menu` adds what MCP servers offer."""

    def __init__(
        self, commands: Collection[str], models: Collection[str], folder: Path | None, menu: ServerMenu | None = None
    ) -> None:
        self._menu = menu
        self._commands = commands
        self._models = models
        self._folder = folder

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        yield from self._own(typed)
        if self._menu and re.fullmatch(r"/\S*", typed):
            yield from _offered(self._menu.commands(typed), replacing=typed)
        elif self._menu and (found := _MENTION.search(typed)):
            yield from _offered(self._menu.mentions(found[1].lstrip('"')), replacing=found[1])

    def _own(self, typed: str) -> Iterator[Completion]:
        if found := re.fullmatch(r"(/\w*)|/model +(\S*)", typed):
            word, choices = (found[1], self._commands) if found[1] else (found[2], self._models)
            yield from (Completion(each, -len(word)) for each in choices if each.startswith(word))
        elif self._folder and (found := _MENTION.search(typed)):
            for path in _paths(self._folder, found[1].lstrip('"')):
                yield Completion(_quoted(path), -len(found[1]), display=printable(path))


def _offered(choices: list[str], *, replacing: str) -> list[Completion]:
    return [Completion(each, -len(replacing)) for each in choices[:_MAX_OFFERED] if each.isprintable()]


def _paths(folder: Path, typed: str) -> list[str]:
    """Return the paths that go on from what is typed. If there are none, return those with such a name at any depth."""
    above, slash, start = typed.rpartition("/")
    start = start.casefold()
    if typed.startswith("/") or ".." in above.split("/"):
        return []
    near = [each for each in _names(folder / above) if each.casefold().startswith(start)]
    found = [above + slash + each for each in near if start or not each.startswith(".")]
    if found or slash:
        return found[:_MAX_OFFERED]
    paths = [""]
    for path in paths:
        if len(paths) < _MAX_SEARCHED and path[-1:] in ("", "/"):
            names = _names(folder / path)
            paths += [path + each for each in names if not each.startswith(".") and each[:-1] not in _SKIPPED]
    return [path for path in paths if start in path.rstrip("/").rpartition("/")[2].casefold()][:_MAX_OFFERED]


def _names(folder: Path) -> list[str]:
    """Return the names in a folder, in order. Those of folders end in a slash."""
    try:
        with os.scandir(folder) as entries:
            names = [f"{each.name}/" if each.is_dir(follow_symlinks=False) else each.name for each in entries]
    except (OSError, ValueError):
        return []
    return sorted(filter(str.isprintable, names))


def _quoted(path: str) -> str:
    """Return a path as a mention spells it. A folder's quote is left open, so that completion can go on."""
    if re.fullmatch(r"[\w./+=#%~$-]+", path):
        return path
    return f'"{path}' if path.endswith("/") else f'"{path}"'
