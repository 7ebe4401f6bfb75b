"""Keeps the values in a project's `.env` and key files from the provider, unless the user approves.

Every call's result passes a hook that withholds them. So they never enter the conversation, and cannot come back
through a summary or memory. The one exception is the result of `reveal_secrets`, which needs approval.
"""

import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from backstay import Hook, HookContext, Replace, Retry, Tool, ToolContext, Use, tool
from backstay.cli.console import note
from backstay.cli.terminal_agent import toolchains
from backstay.cli.terminal_agent.secret_values import PLACEHOLDER, SecretValues, holds_secrets
from backstay.sandbox import Sandbox, file_tools

MAX_FOLDERS = 20_000
MAX_FILE_BYTES = 64 * 1024
_SKIPPED = frozenset({".git", ".hg", ".svn", ".venv", "venv", "node_modules", "site-packages", "__pycache__", ".tox"})
# Two changes within one tick of a file system's clock leave the same time, so only an older time is trusted.
_SETTLED_NS = 3 * 10**9
_EXPLANATION = (
    "\n[Secret values are withheld here, and commands still get the real ones. If you must see one, call "
    "reveal_secrets.]"
)
_WRITTEN_ARGUMENTS = {"write_file": "content", "edit_file": "new", "execute": "command"}
_read_file: Tool = next(each for each in file_tools if each.name == "read_file")


class _FolderListing(NamedTuple):
    changed: int
    folders: list[str]
    secret_files: list[str]


class SecretFiles:
    """The secrets of one folder, and of the folders above it in its repository."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._values = SecretValues()
        self._listings: dict[str, _FolderListing] = {}
        self._contents: dict[str, bytes] = {}
        self._has_warned = False
        self._lock = threading.Lock()

    @property
    def hooks(self) -> list[Hook]:
        return [Hook("arguments", self.refuse_placeholders), Hook("result", self.withhold_secrets, model_only=True)]

    def withheld_from(self, text: str) -> str:
        """Return the text with a placeholder for each secret in it."""
        with self._lock:
            self._refresh()
            return self._values.withheld_from(text)

    def withhold_secrets(self, result: str, ctx: HookContext) -> Replace | None:
        """Replace a result that holds a secret."""
        if ctx.tool == reveal_secrets.name:
            return None
        shown = self.withheld_from(result)
        return None if shown == result else Replace(shown + _EXPLANATION)

    def refuse_placeholders(self, arguments: dict[str, Any], ctx: HookContext) -> Retry | None:
        """Refuse a call that would write a placeholder where the secret belongs."""
        with self._lock:
            self._refresh()  # The call may move a file that is new.
        written = arguments.get(_WRITTEN_ARGUMENTS.get(ctx.tool or "", ""))
        if isinstance(written, str) and (found := PLACEHOLDER.search(written)) and self._is_ours(found[0]):
            return Retry(
                f"{found[0]} only stands for a secret, and writing it would destroy the real value. Edit the text "
                "around it, append with a command, or call reveal_secrets first."
            )
        return None

    def _is_ours(self, placeholder: str) -> bool:
        with self._lock:
            return any(placeholder.endswith(f" in {name}]") for name in self._contents)

    def _refresh(self) -> None:
        paths = []
        for above in toolchains.folders_up_to_repository(self._folder)[1:]:
            paths += self._listing(str(above)).secret_files
        waiting = deque([str(self._folder)])
        for _ in range(MAX_FOLDERS):
            if not waiting:
                break
            listing = self._listing(waiting.popleft())
            waiting += listing.folders
            paths += listing.secret_files
        if waiting and not self._has_warned:
            self._has_warned = True
            note(f"Only the top {MAX_FOLDERS:,} folders here are searched for .env and key files.", "yellow")
        for path in filter(os.path.isfile, paths):
            with suppress(OSError), open(path, "rb") as file:
                name, data = Path(os.path.relpath(path, self._folder)).as_posix(), file.read(MAX_FILE_BYTES)
                if self._contents.get(name) != data:
                    self._values.add_file(name, data)
                    self._contents[name] = data

    def _listing(self, folder: str) -> _FolderListing:
        try:
            status = os.stat(folder)
            changed = max(status.st_ctime_ns, status.st_mtime_ns)
            if (known := self._listings.get(folder)) and known.changed == changed:
                return known
            is_settled = time.time_ns() - changed > _SETTLED_NS
            listing = _FolderListing(changed if is_settled else 0, folders=[], secret_files=[])
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        if holds_secrets(entry.name):
                            listing.secret_files.append(entry.path)
                    elif entry.name not in _SKIPPED:
                        listing.folders.append(entry.path)
        except OSError:
            return _FolderListing(0, folders=[], secret_files=[])
        self._listings[folder] = listing
        return listing


@tool(effect="read", approval=True)
async def reveal_secrets(ctx: ToolContext, sandbox: Use[Sandbox], path: str) -> Any:
    """Read a file with its withheld values in the clear. The user must approve, so ask only if you need the values."""
    return await _read_file(ctx, sandbox, path)


@reveal_secrets.preview
async def _preview(sandbox: Use[Sandbox], path: str) -> str:
    return f"The secrets in {await sandbox.resolve(path)} will be sent to the model's provider."


reveal_secrets.confined_to = "files"
