"""Gives an agent files and commands, isolated from the rest of the machine.

`base` is the interface. `host` and `bwrap` build on `folder`, which accesses files directly. `container` builds on
`shell`, which accesses them by running commands. `tools`, `command_tools` and `background` use only the interface,
so they behave the same on every backend.
"""

from backstay.sandbox.background import BackgroundCommand, start_command
from backstay.sandbox.base import CommandResult, FileInfo, Mount, Sandbox
from backstay.sandbox.bwrap import Bubblewrap, bubblewrap, probe_bubblewrap
from backstay.sandbox.command_tools import background_tools, execute
from backstay.sandbox.engines import Docker, Podman, docker, podman
from backstay.sandbox.errors import SandboxError, SandboxUnavailable
from backstay.sandbox.host import local
from backstay.sandbox.private import ThreadFolders
from backstay.sandbox.process import find_program
from backstay.sandbox.protected import own_folders
from backstay.sandbox.restricted import view
from backstay.sandbox.shell import from_exec
from backstay.sandbox.tools import file_tools, read_tools

__all__ = [
    "BackgroundCommand",
    "Bubblewrap",
    "CommandResult",
    "Docker",
    "FileInfo",
    "Mount",
    "Podman",
    "Sandbox",
    "SandboxError",
    "SandboxUnavailable",
    "ThreadFolders",
    "background_tools",
    "bubblewrap",
    "docker",
    "execute",
    "file_tools",
    "find_program",
    "from_exec",
    "local",
    "own_folders",
    "podman",
    "probe_bubblewrap",
    "read_tools",
    "start_command",
    "view",
]
