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
    import platformdirs

    return platformdirs.user_data_path("backstay", appauthor=False)


def project_folder() -> Path:
    here = Path.cwd()
    marked = (folder for folder in (here, *here.parents) if any((folder / name).exists() for name in _MARKERS))
    return next(marked, here)


def default_store() -> str:
    if chosen := os.environ.get("BACKSTAY_STORE", "").strip():
        return chosen
    project = project_folder()
    digest = hashlib.sha256(os.fsencode(project)).hexdigest()[:12]
    return str(data_folder() / "stores" / f"{project.name[:40]}-{digest}.db")


def is_url(where: object) -> bool:
    """Also if it was only meant as one: taken for a path, its password would become the name of a file."""
    return is_miswritten(where) or (isinstance(where, str) and bool(_URL.match(where)))


def is_miswritten(where: object) -> bool:
    return bool(_MISWRITTEN.search(str(where))) and not (isinstance(where, str) and _URL.match(where))


def shown(where: object) -> str:
    """A store's path, or its URL with no password and only the settings that say where it is."""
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
    return store.with_name(store.name + "-owners")


def contents_folder(store: Path) -> Path:
    """Where undo keeps the contents of files."""
    return store.with_name(store.name + "-files")


def note_opened(*paths: Path) -> None:
    _opened.update([os.path.join(os.path.realpath(path.parent), path.name) for path in paths])


def store_paths(under: str = "") -> list[Path]:
    """The files and folders of every store that this process has opened, or those whose real path begins so."""
    return [Path(path) for path in sorted(path for path in _opened.copy() if path.startswith(under))]
