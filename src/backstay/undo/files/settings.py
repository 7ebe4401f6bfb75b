"""The settings of undo for files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from backstay.core.budget import check_amount
from backstay.core.errors import DefinitionError

BULKY = (
    *(".git", ".hg", ".svn", ".venv", "venv", "node_modules", "__pycache__"),
    *(".tox", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
)
LARGEST_FILE = 512 * 2**20


@dataclass(frozen=True, kw_only=True)
class Undo:
    """What undo keeps of files, and for how long. Give it as `Runtime(undo=Undo(...))`.

    Args:
        files: Record what tools do to a sandbox's files.
        snapshots: Also record all its files at the start of each run, so that they can be checked out later.
        keep_days: How long `gc` leaves the contents that an action or a snapshot needs. None is for ever.
        bulky: Names of folders, at any depth, whose changes by commands are not recorded. `.git` is always one.
        max_file_bytes: The contents of a larger file are not kept. At most 512 MiB.
        max_files: A command does not run in a tree with more files and folders than this, outside the bulky ones.
        max_tree_bytes: A command does not run in a tree whose files to keep add up to more bytes than this.
    """

    files: bool = True
    snapshots: bool = False
    keep_days: float | None = 30
    bulky: Sequence[str] = BULKY
    max_file_bytes: int = 32 * 2**20
    max_files: int = 500_000
    max_tree_bytes: int = 4 * 2**30

    def __post_init__(self) -> None:
        for name in ("files", "snapshots"):
            if not isinstance(getattr(self, name), bool):
                raise DefinitionError(f"Undo({name}=) must be True or False, not {getattr(self, name)!r:.80}.")
        if self.snapshots and not self.files:
            raise DefinitionError("Undo(snapshots=True) needs files=True.")
        check_amount("Undo(keep_days=)", self.keep_days)
        for name in ("max_file_bytes", "max_files", "max_tree_bytes"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise DefinitionError(f"Undo({name}=) must be a whole number above zero, not {value!r:.80}.")
        if self.max_file_bytes > LARGEST_FILE:
            raise DefinitionError(f"Undo(max_file_bytes=) must be at most {LARGEST_FILE:,}, which is 512 MiB.")
        names = [self.bulky] if isinstance(self.bulky, str) or not isinstance(self.bulky, Iterable) else [*self.bulky]
        for name in names:
            if not isinstance(name, str) or name.rstrip("/") in ("", ".", "..") or {*name.rstrip("/")} & {*"/*?"}:
                raise DefinitionError(f"Undo(bulky=) takes names of folders, such as 'target', not {name!r:.80}.")
        object.__setattr__(self, "bulky", tuple(dict.fromkeys([".git", *(name.rstrip("/") for name in names)])))
