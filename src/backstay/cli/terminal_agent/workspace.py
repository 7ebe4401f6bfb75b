"""The built-in agent's sandbox, and the `execute` tool that can ask for more of the machine."""

import contextlib
import hashlib
import os
import subprocess
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from backstay import ToolContext, ToolError, Use, tool
from backstay import sandbox as backends
from backstay.cli.config.schema import Data
from backstay.cli.terminal_agent import toolchains
from backstay.core.errors import DefinitionError
from backstay.sandbox import Bubblewrap, Sandbox
from backstay.sandbox.blocking_work import off_loop
from backstay.sandbox.paths import within
from backstay.sandbox.process import find_program

_NO_WALL = "Commands have no wall here, so each one needs your approval."
# How this machine reaches its package indexes. Only a command that was allowed the network gets them.
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "GOPROXY")
_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "PIP_CONFIG_FILE")
_NETWORK = (*_PROXIES, *map(str.lower, _PROXIES), *_INDEXES, "NPM_CONFIG_REGISTRY", "npm_config_registry", *_FILES)
_PIP_FILES = ("~/.config/pip/pip.conf", "~/.pip/pip.conf", "/etc/pip.conf")
Paths = list[str] | None


def sandbox_for(root: Path, settings: Data) -> tuple[Sandbox, str]:
    """The sandbox, and what the user should be warned of."""
    backend, write_git = settings.get("backend"), settings.get("write_git", False)
    if backend == "podman":
        return _container(root, settings), ""
    found = toolchains.find(root, settings.get("write", ()))
    if backend == "local":
        return backends.local(root, env=found.env, write_git=write_git), _NO_WALL
    if backend is None and not (probe := backends.probe_bubblewrap()):
        return backends.local(root, env=found.env, write_git=write_git), f"{_NO_WALL} {probe.reason} {probe.remedy}"
    options = {key: value for key, value in settings.items() if key not in ("backend", "image")}
    warning = "This folder holds your home folder, so the agent can read and change all of that."
    sandbox = backends.bubblewrap(root, **options).widened(read=found.read, env=found.env)
    return sandbox, warning if Path.home().resolve().is_relative_to(root) else ""


def _container(root: Path, settings: Data) -> Sandbox:
    if "image" not in settings:
        raise DefinitionError('backstay.toml: the podman backend needs sandbox.image, as in image = "python:3.12".')
    closed = [*settings.get("read", ()), *[root / ".git"] * ((root / ".git").exists() > settings.get("write_git", 0))]
    mounts = {str(path): str(path) for path in (root, *settings.get("write", ()))}
    mounts |= {str(path): f"{path}:ro" for path in closed}
    options: Data = {"image": settings["image"], "mounts": mounts, "memory": settings.get("memory")}
    options["network"] = "host" if settings.get("network") else "none"
    options["run_args"] = [f"--env={name}" for name in settings.get("env", ())]
    return backends.podman(name=f"backstay-{hashlib.sha256(repr(options).encode()).hexdigest()[:12]}", **options)


def _asks(sandbox: Use[Sandbox], network: bool, read: Paths, write: Paths) -> bool:
    return not sandbox.walled or bool(network or read or write)


@tool(same_call=["command"], approval=_asks)
async def execute(
    ctx: ToolContext,
    sandbox: Use[Sandbox],
    command: str,
    timeout: Annotated[float, Field(gt=0, le=3600)] = 120,
    network: bool = False,
    read: Paths = None,
    write: Paths = None,
) -> str:
    """Run a shell command in the working folder, and get its output and exit code.

    Each command has a new shell and no input, and whatever it leaves running is ended. It has no network, and sees
    only the working folder and the toolchains. Ask for more only when a command needs it: the user must approve.

    Args:
        timeout: Seconds.
        network: Let this one command use the network, as to install a package.
        read: Other existing folders or files that this one command may read.
        write: Other existing folders that this one command may change. Name ".git" to commit.
    """
    if sandbox.walled and (network or read or write):
        sandbox = await off_loop(_widened, sandbox, network, read, write)
    result: str = await backends.execute(ctx, sandbox, command, timeout)
    return result


@execute.preview
def _preview(sandbox: Use[Sandbox], network: bool, read: Paths, write: Paths) -> str:
    if not sandbox.walled:
        return "There is no wall: this command can do all that you can."
    lines = []
    if network:
        passed = ", ".join(_network_variables())
        lines += ["It may use the network, and this machine's own services." + f" It gets {passed}." * bool(passed)]
    for verb, paths in (("read", read), ("change", write)):
        places = (os.path.realpath(os.path.join(sandbox.root, os.path.expanduser(path))) for path in paths or ())
        lines += [f"It may {verb} {place}" for place in places]
    return "\n".join(lines)


def _reach(sandbox: Sandbox, arguments: Data) -> Sandbox:
    """The sandbox with the other folders that a call may change, so that undo follows it there. Never into `.git`."""
    paths = (os.path.realpath(os.path.join(sandbox.root, os.path.expanduser(p))) for p in arguments.get("write") or ())
    with contextlib.suppress(DefinitionError, ValueError):  # the command will not run either
        others = [path for path in paths if not within(path, sandbox.root) and ".git" not in Path(path).parts]
        return sandbox.widened(write=others) if others and isinstance(sandbox, Bubblewrap) else sandbox
    return sandbox


vars(execute)["_reach"] = _reach


def _widened(sandbox: Sandbox, network: bool, read: Paths, write: Paths) -> Sandbox:
    if not isinstance(sandbox, Bubblewrap):
        raise ToolError("This container cannot be widened for one command. The user can change it in backstay.toml.")
    env = _network_variables() if network else {}
    files = [env[name] for name in _FILES if name in env and os.path.isfile(env[name])]
    commits = any(".git" in Path(path).parts for path in write or ())
    more: dict[str, Any] = {"env": env | (_author(sandbox) if commits else {}), "write_git": commits}
    try:
        return sandbox.widened(read=[*files, *(read or ())], write=write or (), network=network, **more)
    except DefinitionError as error:
        raise ToolError(f"The command did not run. {error}") from None


def _network_variables() -> dict[str, str]:
    found = [path for path in map(os.path.expanduser, _PIP_FILES) if os.path.isfile(path)]
    pip = {"PIP_CONFIG_FILE": found[0]} if found else {}
    return pip | {name: os.environ[name] for name in _NETWORK if name in os.environ}


def _author(sandbox: Sandbox) -> dict[str, str]:
    """The user's name and address for commits. The rest of their git settings may hold credentials."""
    git, found = find_program("git", sandbox.mounts), []
    for key in ("user.name", "user.email") if git else ():
        asked = [str(git), "config", "--global", "--includes", key]
        if value := subprocess.run(asked, cwd="/", capture_output=True, text=True, timeout=10).stdout.strip():
            found.append((key, value))
    names = {"user.name": ("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "user.email": ("EMAIL",)}
    return {name: value for key, value in found for name in names[key]}
