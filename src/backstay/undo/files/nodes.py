"""What a change to a file holds. These values are stored: add fields only with defaults. No I/O."""

import os
import posixpath
from typing import Any, Literal
from urllib.parse import quote, unquote_to_bytes

import msgspec

from backstay.core.change import Change
from backstay.core.messages import Value
from backstay.sandbox.host_paths import slashed
from backstay.sandbox.paths import shown

MAX_NAMED = 20


class Node(Value, frozen=True):
    """What is at a path; None stands for nothing. `hash` names a file's bytes, a link's text or a folder's listing.

    If `unkept` says why there are no contents, `hash` is only a stamp that shows whether the thing has changed.
    """

    kind: Literal["file", "link", "folder", "other"]
    mode: int = 0
    hash: str = ""
    owner: tuple[int, int] | None = None
    unkept: str = ""


class Place(Value, frozen=True):
    """A `path` under a `root`, both escaped. The root is a folder of this machine, unless it is in a `sandbox`."""

    root: str
    path: str = "."
    sandbox: str | None = None


def escaped(path: str) -> str:
    """Return a path as ASCII text, because a file's name may be any bytes and JSON carries only text."""
    return quote(os.fsencode(slashed(path)), safe="/ ")


def unescaped(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text))


def host_path(place: Place) -> str:
    return posixpath.normpath(posixpath.join(unescaped(place.root), unescaped(place.path)))


def parent(path: str) -> str:
    return posixpath.dirname(path) or "."


def is_folder(node: Node | None) -> bool:
    return node is not None and node.kind == "folder"


def without_listing(node: Node | None) -> Node | None:
    """Return a node as a change has it: a folder without its entries, and anything else as it is."""
    return Node("folder", node.mode, owner=node.owner) if node and node.kind == "folder" else node


def same(one: Node | None, other: Node | None) -> bool:
    """Return whether two nodes are equal. Owners are restored where that is allowed, but never compared."""
    if one is None or other is None:
        return one is other
    return (one.kind, one.mode, one.hash) == (other.kind, other.mode, other.hash)


def content_hash(node: Node | None) -> str | None:
    """Return the hash of a file's bytes or a link's text, and None for anything else."""
    return node.hash if node and node.kind in ("file", "link") else None


def change_of(target: str, place: Place, before: Node | None, after: Node | None) -> Change:
    return Change("file", shown(target), *msgspec.to_builtins([before, after, place]))


def parts_of(change: Change) -> tuple[Place, Node | None, Node | None]:
    """Return the place of a change to a file, and its nodes before and after."""
    stored: Any = (change.where, change.before, change.after)
    parts: tuple[Place, Node | None, Node | None] = msgspec.convert(stored, tuple[Place, Node | None, Node | None])
    return parts


def abridged(texts: list[str]) -> list[str]:
    """Return the first `MAX_NAMED` texts, followed by a count of the rest if there are more."""
    rest = len(texts) - MAX_NAMED
    if rest <= 0:
        return list(texts)
    return [*texts[:MAX_NAMED], f"and {rest:,} more"]


def snapshot_root(snapshot: Any) -> str | None:
    """Return the folder that a run's starting snapshot was taken of, or None if it holds no files."""
    if not snapshot or not snapshot.get("trees"):
        return None
    return unescaped(snapshot["trees"][0]["place"]["root"])
