"""Ends a program together with all that it has started, even if this process is killed first."""

import ctypes
import subprocess
import sys
import time
from typing import Self

import psutil

from backstay.sandbox.windows import api

assert sys.platform == "win32"

# A program must not run before it is in its job. In a group of its own, it does not get the console's Ctrl-C.
CREATION_FLAGS = 0x4 | subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
KILL_SECONDS = 10
_ACCOUNTING, _EXTENDED_LIMITS = 1, 9
_KILL_ON_CLOSE = 0x2000
_SET_QUOTA, _TERMINATE = 0x100, 0x1


class Job:
    """A job object. Windows kills the processes in it when its last handle closes."""

    def __init__(self) -> None:
        self._handle = api.create_job(None, None)
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two 64-bit times.
        limits = (ctypes.c_uint32 * (36 if sys.maxsize > 2**32 else 28))()
        limits[4] = _KILL_ON_CLOSE
        api.set_job_information(self._handle, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        api.close_handle(self._handle)

    def start(self, pid: int) -> None:
        """Add a process that was created with `CREATION_FLAGS`, and let it run."""
        process = api.open_process(_SET_QUOTA | _TERMINATE, False, pid)
        try:
            api.assign_to_job(self._handle, process)
        except OSError:
            psutil.Process(pid).kill()
            raise
        finally:
            api.close_handle(process)
        psutil.Process(pid).resume()

    def size(self) -> int:
        """Return how many of its processes are alive."""
        counts = (ctypes.c_uint32 * 12)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
        api.get_job_information(self._handle, _ACCOUNTING, counts, ctypes.sizeof(counts), None)
        return int(counts[10])

    def kill(self) -> None:
        """Kill its processes, and block until they are gone."""
        api.terminate_job(self._handle, 1)
        deadline = time.monotonic() + KILL_SECONDS
        while self.size() and time.monotonic() < deadline:
            time.sleep(0.002)
