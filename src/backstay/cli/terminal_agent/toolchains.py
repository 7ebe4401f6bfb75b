"""Finds what commands need from outside the folder: the virtual environment, its interpreter, and what is on PATH.

The agent can write anything inside the folder, links and `pyvenv.cfg` too. So from there a path is followed only to
what is plainly a Python installation, and only that installation's programs and libraries are shown.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from backstay.sandbox import own_folders

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
_NEVER_SHOWN = ("/proc", "/sys", "/dev", "/run", "/etc")
# What is shown beside a `bin` folder. The rest is not: ~/.cargo, for one, holds credentials.
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
# What else is shown there if a marker exists. These are for Java, conda and Homebrew.
_EXTRA_BY_MARKER = {
    "lib/modules": ("conf", "release"),
    "conda-meta": ("conda-meta", "ssl"),
    "Cellar": ("Cellar", "opt"),
}
_INHERITED_VARIABLES = ("PYENV_VERSION", "RBENV_VERSION", "RUSTUP_TOOLCHAIN", "JAVA_HOME", "GOROOT", "CONDA_PREFIX")
_ROOT_VARIABLES = {".pyenv": "PYENV_ROOT", ".rbenv": "RBENV_ROOT", ".asdf": "ASDF_DATA_DIR"}
_MAX_LINKS = 40


@dataclass(frozen=True)
class Toolchains:
    """The paths that commands may read, their environment, and the virtual environment if there is one."""

    read: list[str]
    env: dict[str, str]
    venv: Path | None


def find(root: Path, writable: Iterable[str] = ()) -> Toolchains:
    """Return the toolchains for a working folder. `writable` names the other folders that the agent can change."""
    agent_writable = [root, *map(Path, writable)]
    folders = [Path(os.path.normpath(each)) for each in os.get_exec_path() if os.path.isabs(each)]
    env = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    wanted: list[Path] = []
    for folder in dict.fromkeys(folders):
        if os.path.isdir(folder) and _may_show(folder, agent_writable):
            wanted += _with_links(folder, agent_writable)
            if (
                folder.name == "shims" and folder.parent.name in _ROOT_VARIABLES
            ):  # Shims would look in the sandbox's HOME.
                env[_ROOT_VARIABLES[folder.parent.name]] = str(folder.parent)
            if os.path.exists(folder / "rustup"):
                env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup")
                wanted += [Path(env["RUSTUP_HOME"])]
    if venv := _venv(root):
        folders.insert(0, venv / "bin")
        env["VIRTUAL_ENV"] = str(venv)
        wanted += [*_installation(venv.resolve() / "bin"), *_interpreter(venv / "bin" / "python")]
        wanted += _installation(venv / "bin")
    shown = sorted({path for path in wanted if os.path.exists(path) and _may_show(path, agent_writable)})
    env["PATH"] = os.pathsep.join(dict.fromkeys([*map(str, folders), "/usr/local/bin", "/usr/bin", "/bin"]))
    return Toolchains([str(path) for path in shown if not _inside(path.parent, shown)], env, venv)


def folders_up_to_repository(folder: Path) -> list[Path]:
    """Return the folder and those above it, as far as the top of its repository."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    return [each for each in (folder, *folder.parents) if each.is_relative_to(top)]


def _venv(root: Path) -> Path | None:
    """Return the folder's own virtual environment, else the active one, else that of its repository, else None."""
    names = (".venv", "venv", "env")
    own = [root / name for name in names]
    above = [folder / name for folder in folders_up_to_repository(root)[1:] for name in names]
    active = [Path(os.environ["VIRTUAL_ENV"]).absolute()] if os.environ.get("VIRTUAL_ENV") else []
    places = [*own, *active, *above]
    return next((path for path in places if os.path.isfile(path / "pyvenv.cfg")), None)


def _interpreter(python: Path) -> Iterator[Path]:
    """Yield the paths of the Python installation that a virtual environment's interpreter comes from."""
    homes = [each.parent for each in _link_targets(python)]
    with contextlib.suppress(OSError), (python.parent.parent / "pyvenv.cfg").open(errors="replace") as file:
        lines = (line.partition("=") for line in file.read(10_000).splitlines())
        homes += [Path(value.strip()) for key, _, value in lines if key.strip() == "home" and "\0" not in value]
    for home in homes:
        if home.is_absolute() and home.name == "bin" and any(home.parent.glob("lib*/py*/os.py")):
            yield from _installation(home)


def _with_links(folder: Path, agent_writable: list[Path]) -> Iterator[Path]:
    """Yield a folder of programs, and the installations that its links lead to, as those of pipx and uv do."""
    yield from _installation(folder)
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        links = [Path(entry.path) for entry in entries if entry.is_symlink()]
        for link in links:
            for target in _link_targets(link):
                if _inside(target, agent_writable) or not os.path.isfile(target):
                    break
                if target.parent != folder and os.access(target, os.X_OK):
                    yield from _installation(target.parent) if target.parent.name == "bin" else [target]
                    if os.path.isfile(target.parent.parent / "pyvenv.cfg"):
                        yield from _interpreter(target.parent / "python")


def _installation(folder: Path) -> list[Path]:
    """Return the paths that the programs in a folder need."""
    prefix, home = folder.parent, Path.home()
    if (folder.name == "shims" and prefix not in (home, home / ".local")) or os.path.isdir(prefix / "pkg" / "tool"):
        return [folder, prefix]  # This is a version manager such as pyenv, or Go.
    if prefix in (home, home / ".local"):
        return [folder, prefix / "lib"] if prefix != home else [folder]
    more = [name for marker, names in _EXTRA_BY_MARKER.items() if os.path.exists(prefix / marker) for name in names]
    return [folder, *(prefix / name for name in (*_BESIDE_BIN, *more))] if folder.name == "bin" else [folder]


def _link_targets(path: Path) -> Iterator[Path]:
    """Yield each path that a chain of links passes through, since all of them must exist for it to work."""
    for _ in range(_MAX_LINKS):
        if not os.path.islink(path):
            return
        path = Path(os.path.normpath(Path(os.path.realpath(path.parent), os.readlink(path))))
        yield path


def _may_show(path: Path, agent_writable: list[Path]) -> bool:
    """Return whether a path may be added to the sandbox.

    It must not lie in a system folder or one that the agent can change, and must not hold a private folder.
    """
    closed = [*agent_writable, *map(Path, (*_SYSTEM, *_NEVER_SHOWN, *own_folders()))]
    private = [Path.home(), Path(os.path.realpath(Path.home())), Path("/tmp"), *agent_writable]
    if ".." in path.parts or any(_inside(Path(os.path.realpath(each)), agent_writable) for each in path.parents):
        return False  # The path leads through a folder where the agent may have put a link.
    for form in (path, Path(os.path.realpath(path))):
        if _inside(form, closed) or any(folder.is_relative_to(form) for folder in private):
            return False
    return True


def _inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
