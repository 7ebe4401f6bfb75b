"""What these tests share."""

import os
import sys

import psutil


def contents(root):
    return {path.relative_to(root).as_posix(): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def results(rt, run):
    return [message.text for message in rt.messages(run.thread) if message.role == "tool"]


def python(code):
    """A command that means the same to sh and to cmd.exe."""
    return f'"{sys.executable}" -S -c "{code}"'


def is_gone(process):
    try:
        return not process.is_running() or (os.name == "posix" and process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
