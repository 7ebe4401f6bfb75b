"""The calls of the Windows API that Python's own library does not offer. One that fails raises an OSError."""

import ctypes
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR
from typing import Any

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)


def _declare(function: Any, result: Any, *arguments: Any, failure: int | None = 0) -> Callable[..., int]:
    function.restype, function.argtypes = result, arguments

    def call(*values: Any) -> int:
        if (returned := function(*values)) == failure:
            raise ctypes.WinError(ctypes.get_last_error())
        return int(returned)

    return call


_INVALID = HANDLE(-1).value
close_handle = _declare(_kernel.CloseHandle, BOOL, HANDLE)
create_file = _declare(
    _kernel.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, failure=_INVALID
)
get_file_information = _declare(_kernel.GetFileInformationByHandleEx, BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
set_file_attributes = _declare(_kernel.SetFileAttributesW, BOOL, LPCWSTR, DWORD)
get_long_path_name = _declare(_kernel.GetLongPathNameW, DWORD, LPCWSTR, LPWSTR, DWORD)
move_file = _declare(_kernel.MoveFileExW, BOOL, LPCWSTR, LPCWSTR, DWORD)
lock_file = _declare(_kernel.LockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
get_file_security = _declare(_security.GetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID, DWORD, LPVOID)
set_file_security = _declare(_security.SetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID)
create_job = _declare(_kernel.CreateJobObjectW, HANDLE, LPVOID, LPCWSTR, failure=None)
set_job_information = _declare(_kernel.SetInformationJobObject, BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
get_job_information = _declare(_kernel.QueryInformationJobObject, BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD, LPVOID)
assign_to_job = _declare(_kernel.AssignProcessToJobObject, BOOL, HANDLE, HANDLE)
terminate_job = _declare(_kernel.TerminateJobObject, BOOL, HANDLE, DWORD)
open_process = _declare(_kernel.OpenProcess, HANDLE, DWORD, BOOL, DWORD, failure=None)
