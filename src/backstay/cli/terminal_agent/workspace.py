"""The built-in agent's sandbox, and the `execute` tool that can ask for more of the machine."""

import asyncio
import contextlib
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field

from backstay import DefinitionError, ToolContext, ToolError, Use, tool
from backstay.cli.config.files import Data
from backstay.cli.terminal_agent import toolchains
from backstay.sandbox import Bubblewrap, Sandbox, bubblewrap, docker, find_program, local, podman, probe_bubblewrap
from backstay.sandbox import execute as execute_in_sandbox

_NOT_ISOLATED = "Commands are not isolated here, so each one needs your approval."
_ENGINES = {"docker": docker, "podman": podman}
# How this machine reaches its package indexes. Only a command that was allowed the network gets them.
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "GOPROXY")
_FILE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "PIP_CONFIG_FILE")
_NETWORK_VARIABLES = (
    *_PROXIES,
    *map(str.lower, _PROXIES),
    *_INDEXES,
    "NPM_CONFIG_REGISTRY",
    "npm_config_registry",
    *_FILE_VARIABLES,
)
_PIP_FILES = ("~/.config/pip/pip.conf", "~/.pip/pip.conf", "/etc/pip.conf")
Paths = list[str] | None


def sandbox_for(root: Path, settings: Data) -> tuple[Sandbox, str]:
    """Return the sandbox for a folder, and a warning for the user, which may be empty."""
    backend, write_git = settings.get("backend"), settings.get("write_git", False)
    if backend in _ENGINES:
        return _container(root, settings), ""
    found = toolchains.find(root, settings.get("write", ()))
    if backend == "local":
        return local(root, env=found.env, write_git=write_git), _NOT_ISOLATED
    if backend is None and not (probe := probe_bubblewrap()):
        unisolated = local(root, env=found.env, write_git=write_git)
        remedy = f" {probe.remedy}" if sys.platform == "linux" else ""
        return unisolated, f"{_NOT_ISOLATED} {probe.reason}{remedy}\n{_container_offer(unisolated)}"
    options = {key: value for key, value in settings.items() if key not in ("backend", "image")}
    warning = "This folder holds your home folder, so the agent can read and change all of that."
    sandbox = bubblewrap(root, **options).widened(read=found.read, env=found.env)
    return sandbox, warning if Path.home().resolve().is_relative_to(root) else ""


def _container_offer(sandbox: Sandbox) -> str:
    """Return how to isolate commands with the container engine that is installed, or else with Docker."""
    installed = next((name for name in _ENGINES if find_program(name, sandbox.mounts)), None)
    first = f"{installed} is installed. To run commands in it," if installed else "To isolate them, install Docker and"
    table = f'  [sandbox]\n  backend = "{installed or "docker"}"\n  image = "python:3.12"'
    return f"{first} put this in backstay.toml, with an image that has your tools:\n{table}"


def _container(root: Path, settings: Data) -> Sandbox:
    if "image" not in settings:
        raise DefinitionError('backstay.toml: a container needs sandbox.image, as in image = "python:3.12".')
    read_only = list(settings.get("read", ()))
    if (root / ".git").exists() and not settings.get("write_git"):
        read_only.append(root / ".git")
    mounts = {str(path): _in_container(path) for path in (root, *settings.get("write", ()))}
    mounts |= {str(path): f"{_in_container(path)}:ro" for path in read_only}
    options: Data = {"image": settings["image"], "mounts": mounts, "memory": settings.get("memory")}
    options["network"] = "host" if settings.get("network") else "none"
    options["run_args"] = [f"--env={name}" for name in settings.get("env", ())]
    name = f"backstay-{hashlib.sha256(repr(options).encode()).hexdigest()[:12]}"
    return _ENGINES[settings["backend"]](name=name, **options)


def _in_container(path: str | Path) -> str:
    """Return where a container has a path of this machine: at the same place, or on Windows as in /C/Users."""
    return "/" + Path(path).as_posix().replace(":", "").lstrip("/") if sys.platform == "win32" else str(path)


def _needs_approval(sandbox: Use[Sandbox], network: bool, read: Paths, write: Paths) -> bool:
    return not sandbox.walled or bool(network or read or write)


@tool(same_call=["command"], approval=_needs_approval)
async def execute(
    ctx: ToolContext,
    sandbox: Use[Sandbox],
    command: str,
    timeout: Annotated[float, Field(gt=0, le=3600)] = 120,
    network: bool = False,
    read: Paths = None,
    write: Paths = None,
    background: bool = False,
) -> str:
    """Run a shell command in the working folder, and get its output and exit code.

    Each command has a new shell and no input, and whatever it leaves running is ended. It has no network, and sees
    only the working folder and the toolchains. Ask for more only when a command needs it: the user must approve.

    Args:
        timeout: Seconds.
        network: Let this one command use the network, as to install a package.
        read: Other existing folders or files that this one command may read.
        write: Other existing folders that this one command may change. Name ".git" to commit.
        background: Leave it running, as for a dev server, until you stop it or give your final answer. Do not add `&`.
            Later commands can reach it on localhost if their `network` is the same. The user's browser can only if
            `network` is set.
    """
    if sandbox.walled and (network or read or write):
        sandbox = await asyncio.to_thread(_widened, sandbox, network=network, read=read, write=write)
    result: str = await execute_in_sandbox(ctx, sandbox, command, timeout, background)
    return result


@execute.preview
def _preview(sandbox: Use[Sandbox], network: bool, read: Paths, write: Paths, background: bool) -> str:
    lines = ["It keeps running until the agent stops it or has answered."] if background else []
    if not sandbox.walled:
        return "\n".join(["This command is not isolated: it can do all that you can.", *lines])
    if network:
        line = "It may use the network, and this machine's own services."
        if variables := _network_variables():
            line += f" It gets {', '.join(variables)}."
        lines.append(line)
    for verb, paths in (("read", read), ("change", write)):
        lines += [f"It may {verb} {_resolve(sandbox, path)}" for path in paths or ()]
    return "\n".join(lines)


def _resolve(sandbox: Sandbox, path: str) -> str:
    return os.path.realpath(os.path.join(sandbox.root, os.path.expanduser(path)))


def _sandbox_for_undo(sandbox: Sandbox, arguments: Data) -> Sandbox:
    """Return the sandbox with the other folders that a call may change, except `.git`, so that undo records them."""
    paths = (_resolve(sandbox, path) for path in arguments.get("write") or ())
    with contextlib.suppress(DefinitionError, ValueError):  # Then the command will not run either.
        others = [
            path for path in paths if not Path(path).is_relative_to(sandbox.root) and ".git" not in Path(path).parts
        ]
        return sandbox.widened(write=others) if others and isinstance(sandbox, Bubblewrap) else sandbox
    return sandbox


execute.widened_sandbox = _sandbox_for_undo
execute.confined_to = "commands"


def _widened(sandbox: Sandbox, *, network: bool, read: Paths, write: Paths) -> Sandbox:
    """Return the sandbox with the access that one approved command asked for."""
    if not isinstance(sandbox, Bubblewrap):
        raise ToolError("This container cannot be widened for one command. The user can change it in backstay.toml.")
    env = _network_variables() if network else {}
    files = [env[name] for name in _FILE_VARIABLES if name in env and os.path.isfile(env[name])]
    commits = any(".git" in Path(path).parts for path in write or ())
    if commits:
        env |= _author_variables(sandbox)
    try:
        return sandbox.widened(
            read=[*files, *(read or ())], write=write or (), network=network, env=env, write_git=commits
        )
    except DefinitionError as error:
        raise ToolError(f"The command did not run. {error}") from None


def _network_variables() -> dict[str, str]:
    found = [path for path in map(os.path.expanduser, _PIP_FILES) if os.path.isfile(path)]
    pip = {"PIP_CONFIG_FILE": found[0]} if found else {}
    return pip | {name: os.environ[name] for name in _NETWORK_VARIABLES if name in os.environ}


def _author_variables(sandbox: Sandbox) -> dict[str, str]:
    """Return the user's name and address for commits. The rest of their git settings may hold credentials."""
    git = find_program("git", sandbox.mounts)
    if git is None:
        return {}
    variables: dict[str, str] = {}
    for key, names in (("user.name", ("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME")), ("user.email", ("EMAIL",))):
        command = [git, "config", "--global", "--includes", key]
        if value := subprocess.run(command, cwd="/", capture_output=True, text=True, timeout=10).stdout.strip():
            variables |= dict.fromkeys(names, value)
    return variables
