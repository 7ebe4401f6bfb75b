"""The third-party programs that `.ci/peers` installs, and a server that misbehaves on request."""

import os
import sys
from pathlib import Path

import psutil

from tests.components import missing

UNRULY = [sys.executable, "-I", "-S", str(Path(__file__).with_name("mcp_unruly.py"))]


def peers():
    if not (folder := os.environ.get("BACKSTAY_TEST_PEERS")):
        missing('BACKSTAY_TEST_PEERS is not set. Run: eval "$(.ci/peers)"')
    return Path(folder)


def node():
    return str(peers() / "node/bin/node")


def reference(name, *args):
    script = peers() / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js"
    return [node(), str(script), *map(str, args)]


def child_with(words):
    """The one living child of this process whose command has these words."""
    children = (each for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == os.getpid())
    (found,) = (each for each in children if words in " ".join(each.info["cmdline"] or ()))
    return found


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
