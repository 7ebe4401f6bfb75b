"""Where stores live, and which files an agent must be kept away from."""

import hashlib
import os
import re
from pathlib import Path

_MARKERS = ("backstay.toml", "pyproject.toml", ".git")
_URL = re.compile(r"\s*[A-Za-z][\w+]+://")
_MISWRITTEN = re.compile(r"postgres(ql)?(\+\w+)?:/|(^|[\s;])(password|dbname)\s*=|^host=\S+\s+\w+=", re.IGNORECASE)
_opened: set[str] = set()


def data_folder() -> Path:
    """Return the folder in which Backstay keeps this user's data."""
    import platformdirs

    return platformdirs.user_data_path("backstay", appauthor=False)


def project_folder() -> Path:
    """Return the nearest folder that has a project's marker file, or else the working directory."""
    here = Path.cwd()
    marked = (folder for folder in (here, *here.parents) if any((folder / name).exists() for name in _MARKERS))
    return next(marked, here)


def default_store() -> str:
    """Return the store that BACKSTAY_STORE names, or else the current project's own."""
    if chosen := os.environ.get("BACKSTAY_STORE", "").strip():
        return chosen
    project = project_folder()
    digest = hashlib.sha256(os.fsencode(project)).hexdigest()[:12]
    return str(data_folder() / "stores" / f"{project.name[:40]}-{digest}.db")


def is_url(where: object) -> bool:
    """Return whether this is a URL, or was meant as one. Taken for a path, its password would end up in a file name."""
    return is_miswritten(where) or (isinstance(where, str) and bool(_URL.match(where)))


def is_miswritten(where: object) -> bool:
    """Return whether this looks like a PostgreSQL address, but is not a plain URL string."""
    return bool(_MISWRITTEN.search(str(where))) and not (isinstance(where, str) and _URL.match(where))


def shown(where: object) -> str:
    """Return a store's path, or its URL with no password and only the settings that say where it is."""
    if not is_url(where):
        return str(where)
    if is_miswritten(where):
        return "URL"
    scheme, _, rest = str(where).strip().partition("://")
    rest = re.sub(r"(?s)([?&]\w*password=)[^&]*", r"\1", rest)
    base, _, query = re.sub(r"(?s)^([^:/@?]*):.*@", r"\1@", rest).partition("?")
    kept = [pair for pair in query.split("&") if pair.startswith(("host=", "port=", "dbname=", "user=", "schema="))]
    return f"{scheme}://{base}?{'&'.join(kept)}".rstrip("?")


def owners_folder(store: Path) -> Path:
    """Return the folder of the lock files by which a SQLite store's owners show that they are alive."""
    return store.with_name(store.name + "-owners")


def contents_folder(store: Path) -> Path:
    """Return the folder in which the contents of files are kept for a SQLite store."""
    return store.with_name(store.name + "-files")


def note_opened(*paths: Path) -> None:
    """Remember that these paths belong to a store, so that agents are kept away from them."""
    _opened.update([os.path.join(os.path.realpath(path.parent), path.name) for path in paths])


def store_paths(under: str = "") -> list[Path]:
    """Return the files and folders of every store that this process has opened, whose real path starts with `under`."""
    return [Path(path) for path in sorted(path for path in _opened.copy() if path.startswith(under))]
