"""Gives an agent files and commands, isolated from the rest of the machine.

`base` is the interface. `host` and `bwrap` build on `folder`, which accesses files directly. `container` builds on
`shell`, which accesses them by running commands. `tools` uses only the interface, so the tools behave the same on every
backend.
"""

from backstay.sandbox.base import CommandResult, FileInfo, Mount, Sandbox
from backstay.sandbox.bwrap import Bubblewrap, bubblewrap, probe_bubblewrap
from backstay.sandbox.container import Podman, podman
from backstay.sandbox.errors import SandboxError, SandboxUnavailable
from backstay.sandbox.host import local
from backstay.sandbox.private import ThreadFolders
from backstay.sandbox.process import find_program
from backstay.sandbox.protected import own_folders
from backstay.sandbox.restricted import view
from backstay.sandbox.shell import from_exec
from backstay.sandbox.tools import execute, file_tools, read_tools

__all__ = [
    "Bubblewrap",
    "CommandResult",
    "FileInfo",
    "Mount",
    "Podman",
    "Sandbox",
    "SandboxError",
    "SandboxUnavailable",
    "ThreadFolders",
    "bubblewrap",
    "execute",
    "file_tools",
    "find_program",
    "from_exec",
    "local",
    "own_folders",
    "podman",
    "probe_bubblewrap",
    "read_tools",
    "view",
]
