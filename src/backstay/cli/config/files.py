"""Finds the user's and the project's settings files, and reads their text."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from backstay import DefinitionError
from backstay.cli.piped import decode

SETTINGS_NAME = "backstay.toml"
MAX_BYTES = 256 * 1024
Data: TypeAlias = dict[str, Any]


def user_file() -> Path:
    """Return the path of the user's own settings file, which may not exist."""
    import platformdirs

    return platformdirs.user_config_path("backstay") / SETTINGS_NAME


def project_file(folder: Path, name: str = SETTINGS_NAME) -> Path | None:
    """Return the nearest file of that name in the folder or above it, other than the user's own, or None."""
    for parent in (folder, *folder.parents):
        path = parent / name
        if os.path.lexists(path) and path != user_file():
            return path
    return None


def read_text(path: Path) -> str:
    """Return the text of a settings file, whatever its encoding."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise DefinitionError(f"{path} must be a file of at most {MAX_BYTES // 1024} KiB.")
    # Text that was pasted from a web page often has no-break spaces.
    return decode(path.read_bytes(), str(path)).replace("\N{NO-BREAK SPACE}", " ")
