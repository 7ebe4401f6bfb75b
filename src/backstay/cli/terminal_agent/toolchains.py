"""Finds what commands need from outside the folder: the virtual environment, its interpreter, and what is on PATH.

The agent can write anything inside the folder, links and `pyvenv.cfg` too. So from there a path is followed only to
what is plainly a Python installation, and only that installation's programs and libraries are let in.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from backstay.sandbox.paths import within
from backstay.sandbox.protected import own_folders

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
_CLOSED = ("/proc", "/sys", "/dev", "/run", "/etc")
# Beside a `bin` folder. The rest stays out: ~/.cargo, for one, holds credentials.
_BESIDE = ("lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
# And more where the first is there: for Java, conda and Homebrew.
_ALSO = {"lib/modules": ("conf", "release"), "conda-meta": ("conda-meta", "ssl"), "Cellar": ("Cellar", "opt")}
_INHERITED = ("PYENV_VERSION", "RBENV_VERSION", "RUSTUP_TOOLCHAIN", "JAVA_HOME", "GOROOT", "CONDA_PREFIX")
_ROOTS = {".pyenv": "PYENV_ROOT", ".rbenv": "RBENV_ROOT", ".asdf": "ASDF_DATA_DIR"}
_MAX_LINKS = 40


@dataclass(frozen=True)
class Toolchains:
    read: list[str]
    env: dict[str, str]
    venv: Path | None


def find(root: Path, writable: Iterable[str] = ()) -> Toolchains:
    unsafe = [root, *map(Path, writable)]
    folders = [Path(os.path.normpath(each)) for each in os.get_exec_path() if os.path.isabs(each)]
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    wanted: list[Path] = []
    for folder in dict.fromkeys(folders):
        if os.path.isdir(folder) and _may_show(folder, unsafe):
            wanted += _with_links(folder, unsafe)
            if folder.name == "shims" and folder.parent.name in _ROOTS:  # they would look under the sandbox's HOME
                env[_ROOTS[folder.parent.name]] = str(folder.parent)
            if os.path.exists(folder / "rustup"):
                env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup")
                wanted += [Path(env["RUSTUP_HOME"])]
    if venv := _venv(root):
        folders.insert(0, venv / "bin")
        env["VIRTUAL_ENV"] = str(venv)
        wanted += [*_installation(venv.resolve() / "bin"), *_interpreter(venv / "bin" / "python")]
        wanted += _installation(venv / "bin")
    shown = sorted({path for path in wanted if os.path.exists(path) and _may_show(path, unsafe)})
    env["PATH"] = os.pathsep.join(dict.fromkeys([*map(str, folders), "/usr/local/bin", "/usr/bin", "/bin"]))
    return Toolchains([str(path) for path in shown if not _inside(path.parent, shown)], env, venv)


def up_to_the_top(folder: Path) -> list[Path]:
    """The folder and those above it, as far as the top of its repository."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    return [each for each in (folder, *folder.parents) if each.is_relative_to(top)]


def _venv(root: Path) -> Path | None:
    """The folder's own, else the active one, else that of the repository which the folder is part of."""
    own, *above = ([each / name for name in (".venv", "venv", "env")] for each in up_to_the_top(root))
    active = [Path(os.environ["VIRTUAL_ENV"]).absolute()] if os.environ.get("VIRTUAL_ENV") else []
    places = [*own, *active, *(path for paths in above for path in paths)]
    return next((path for path in places if os.path.isfile(path / "pyvenv.cfg")), None)


def _interpreter(python: Path) -> Iterator[Path]:
    homes = [each.parent for each in _hops(python)]
    with contextlib.suppress(OSError), (python.parent.parent / "pyvenv.cfg").open(errors="replace") as file:
        lines = (line.partition("=") for line in file.read(10_000).splitlines())
        homes += [Path(value.strip()) for key, _, value in lines if key.strip() == "home" and "\0" not in value]
    for home in homes:
        if home.is_absolute() and home.name == "bin" and any(home.parent.glob("lib*/py*/os.py")):
            yield from _installation(home)


def _with_links(folder: Path, unsafe: list[Path]) -> Iterator[Path]:
    """A folder of programs, and the installations that its links lead to, as those of pipx and uv do."""
    yield from _installation(folder)
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        links = [Path(entry.path) for entry in entries if entry.is_symlink()]
        for link in links:
            for hop in _hops(link):
                if _inside(hop, unsafe) or not os.path.isfile(hop):
                    break
                if hop.parent != folder and os.access(hop, os.X_OK):
                    yield from _installation(hop.parent) if hop.parent.name == "bin" else [hop]
                    if os.path.isfile(hop.parent.parent / "pyvenv.cfg"):
                        yield from _interpreter(hop.parent / "python")


def _installation(folder: Path) -> list[Path]:
    prefix, home = folder.parent, Path.home()
    if (folder.name == "shims" and prefix not in (home, home / ".local")) or os.path.isdir(prefix / "pkg" / "tool"):
        return [folder, prefix]  # pyenv and its like, or Go
    if prefix in (home, home / ".local"):
        return [folder, prefix / "lib"] if prefix != home else [folder]
    more = [name for sign, names in _ALSO.items() if os.path.exists(prefix / sign) for name in names]
    return [folder, *(prefix / name for name in (*_BESIDE, *more))] if folder.name == "bin" else [folder]


def _hops(path: Path) -> Iterator[Path]:
    """Each place that a chain of links passes, since all of them must be there for it to work."""
    for _ in range(_MAX_LINKS):
        if not os.path.islink(path):
            return
        path = Path(os.path.normpath(Path(os.path.realpath(path.parent), os.readlink(path))))
        yield path


def _may_show(path: Path, unsafe: list[Path]) -> bool:
    closed = [*unsafe, *map(Path, (*_SYSTEM, *_CLOSED, *own_folders()))]
    private = [Path.home(), Path(os.path.realpath(Path.home())), Path("/tmp"), *unsafe]
    if ".." in path.parts or any(_inside(Path(os.path.realpath(each)), unsafe) for each in path.parents):
        return False  # the way there leads through a folder where the agent may have put a link
    return not any(
        _inside(each, closed) or any(_inside(folder, [each]) for folder in private)
        for each in (path, Path(os.path.realpath(path)))
    )


def _inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(within(str(path), str(folder)) for folder in folders)
