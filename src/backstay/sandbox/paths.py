"""Checks the paths and patterns that a sandbox is given, as text and with no I/O. Matching is in `core/paths.py`."""

import os
import posixpath
import re

from backstay.core.errors import InvalidInput
from backstay.core.paths import Glob, within
from backstay.sandbox.errors import SandboxError, path_error

MAX_PATH = 4096
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def relative(path: str, *roots: str) -> str:
    """Return the path relative to the root, with no `.` or `..` in it. The root itself is ".".

    All of `roots` are names of the same folder.
    """
    path = os.fspath(path)
    if len(path) > MAX_PATH or _CONTROL.search(path):
        raise SandboxError("invalid_path", f"{path!r:.300} holds a control character or is over {MAX_PATH} long.")
    if path.startswith("~"):
        raise SandboxError("invalid_path", f"{path!r:.300} starts with ~, but there is no home folder. Start with ./")
    clean = posixpath.normpath(path)
    if clean.startswith("/"):
        clean = "/" + clean.lstrip("/")
        clean = next((posixpath.relpath(clean, root) for root in roots if within(clean, root)), "..")
    if within(clean, ".."):
        raise path_error("invalid_path", path)
    return clean


def usable(resolved: str) -> str:
    """Return a resolved path in a form that `relative` accepts. It would refuse Word's `~$notes.docx`."""
    return f"./{resolved}" if resolved.startswith("~") else resolved


def shown(name: str) -> str:
    """Return a name for display, escaped if it could pass for two lines of a listing."""
    return ascii(name) if _CONTROL.search(name) else name


def parse_glob(*patterns: str) -> Glob:
    """Return the patterns as a `Glob`, or raise a `SandboxError` with the code "invalid_pattern"."""
    try:
        return Glob(*patterns)
    except InvalidInput as error:
        raise SandboxError("invalid_pattern", str(error)) from None
