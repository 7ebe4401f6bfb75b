"""Protects Backstay's own files. An agent must not read stores or the user's settings, or change `backstay.toml`."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from backstay.core.paths import within
from backstay.journal.location import data_folder, store_paths
from backstay.sandbox import activity
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.host_paths import real_path, slashed
from backstay.sandbox.open_folder import read_start

SETTINGS = "backstay.toml"
_MAX_SETTINGS = 2**20


def own_folders() -> list[str]:
    """Return the folders that hold Backstay's data and the user's settings, which no sandbox exposes."""
    import platformdirs

    return [real_path(path) for path in (data_folder(), platformdirs.user_config_path("backstay"))]


def hidden_under(folder: str | Path) -> list[str]:
    """Return the hidden paths in a folder, whether they exist or not. Do not cache this: a store may open later."""
    paths = [*own_folders(), *map(slashed, store_paths(str(Path(folder))))]
    return [path for path in paths if within(path, str(folder))]


def settings_refused() -> SandboxError:
    return SandboxError("permission_denied", f"{SETTINGS} holds Backstay's settings. Ask the user to change it.")


@contextmanager
def settings_kept(folders: Iterable[Path]) -> Iterator[list[str]]:
    """Undo a command's change to the settings file, where no mount could prevent it. Yield notes for the model.

    What is found in its place is renamed, not deleted, as a person may have saved it meanwhile.
    """
    before = {folder / SETTINGS: _state(folder / SETTINGS) for folder in folders}
    notes: list[str] = []
    try:
        yield notes
    finally:
        for path, (mode, content) in before.items():
            if _state(path) == (mode, content):
                continue
            notes.append(f"\n[A command may not change {SETTINGS}, so the change was taken back.]")
            if os.path.lexists(path):
                refused = path.with_name(f"{SETTINGS}.refused-{secrets.token_hex(4)}")
                with activity.writing(slashed(refused), renamed_from=slashed(path)):
                    path.rename(refused)
            if stat.S_ISLNK(mode):
                os.symlink(content, path)
            elif stat.S_ISREG(mode):
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode)), "wb") as file:
                    file.write(content)


def _state(path: Path) -> tuple[int, bytes]:
    try:
        mode = path.lstat().st_mode
        if not stat.S_ISREG(mode):
            return mode, os.readlink(os.fsencode(path)) if stat.S_ISLNK(mode) else b""
        return mode, read_start(str(path), _MAX_SETTINGS)
    except OSError:
        return 0, b""
