"""The system calls that change files: a seccomp filter that reports them, and the paths that they name."""

import ctypes
import errno
import os
import struct

libc = ctypes.CDLL(None, use_errno=True)

# For each call: its number on x86-64 and on ARM64, what it does, and which of its arguments hold the folder's handle
# and the name of each path. None stands for no such call, or no such argument.
_CALLS: list[tuple[int, int | None, str, list[tuple[int | None, int | None]]]] = [
    (2, None, "open", [(None, 0)]),
    (257, 56, "open", [(0, 1)]),
    (437, 437, "openat2", [(0, 1)]),
    (85, None, "creat", [(None, 0)]),
    (76, 45, "modify", [(None, 0)]),  # truncate
    (280, 88, "modify", [(0, 1)]),  # utimensat
    (82, None, "rename", [(None, 0), (None, 1)]),
    (264, 38, "rename", [(0, 1), (2, 3)]),
    (316, 276, "renameat2", [(0, 1), (2, 3)]),
    (86, None, "link", [(None, 0), (None, 1)]),
    (265, 37, "link", [(0, 1), (2, 3)]),
    (83, None, "create", [(None, 0)]),  # mkdir
    (258, 34, "create", [(0, 1)]),
    (88, None, "create", [(None, 1)]),  # symlink
    (266, 36, "create", [(1, 2)]),
    (133, None, "create", [(None, 0)]),  # mknod
    (259, 33, "create", [(0, 1)]),
    (84, None, "delete", [(None, 0)]),  # rmdir
    (87, None, "delete", [(None, 0)]),  # unlink
    (263, 35, "delete", [(0, 1)]),
    (90, None, "chmod", [(None, 0)]),
    (91, 52, "chmod", [(0, None)]),
    (268, 53, "chmod", [(0, 1)]),
    (452, 452, "chmod", [(0, 1)]),
    (188, 5, "chmod", [(None, 0)]),  # setxattr, since an access list sets the mode too
    (190, 7, "chmod", [(0, None)]),
    (425, 425, "unknown", []),  # io_uring_setup, after which files can be changed with no system call
    (161, 51, "unknown", []),  # chroot
]
_IS_X86 = os.uname().machine == "x86_64"
_ARCHITECTURE, _SECCOMP = (0xC000003E, 317) if _IS_X86 else (0xC00000B7, 277)
_BY_NUMBER = {number: (kind, paths) for x86, arm, kind, paths in _CALLS if (number := x86 if _IS_X86 else arm)}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NO_NEW_PRIVILEGES = 38
_SET_FILTER, _NEW_LISTENER, _IGNORE_SIGNALS = 1, 8, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_SET_FLAGS, _HAND_OVER_PROCESSOR = 0x40082104, 1
_CURRENT_FOLDER = -100
_MAX_LINKS = 40


def install_filter() -> int:
    """Report the writes of this thread and of all that it starts. Return the handle on which they are reported."""
    load, if_equal, if_any_bit, finish = 0x20, 0x15, 0x45, 0x06
    report, allow = (finish, 0, 0, 0x7FC00000), (finish, 0, 0, 0x7FFF0000)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, _ARCHITECTURE), report, (load, 0, 0, 0)]
    for number, (kind, paths) in _BY_NUMBER.items():
        steps = [report]
        if kind == "open":  # Its flags follow its name, and opening to read is not reported.
            flags = 16 + 8 * ((paths[0][1] or 0) + 1)
            steps = [(load, 0, 0, flags), (if_any_bit, 0, 1, _WRITING), report, allow]
        program += [(if_equal, 0, len(steps), number), *steps]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    listener = libc.syscall(_SECCOMP, _SET_FILTER, _NEW_LISTENER | _IGNORE_SIGNALS, header)
    if listener < 0 and ctypes.get_errno() == errno.EINVAL:  # Linux before 5.19
        listener = libc.syscall(_SECCOMP, _SET_FILTER, _NEW_LISTENER, header)
    libc.ioctl(checked(listener), ctypes.c_ulong(_SET_FLAGS), _HAND_OVER_PROCESSOR)  # It saves time from Linux 6.6 on.
    return int(listener)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Syscall:
    """The next system call that the filter has paused. `resume` lets it go on unchanged.

    `mounts` maps folders as the caller sees them to where they are on this machine.
    """

    def __init__(self, listener: int, mounts: dict[str, str]) -> None:
        data = ctypes.create_string_buffer(80)
        checked(libc.ioctl(listener, ctypes.c_ulong(_RECEIVE), data))
        self._listener, self._mounts = listener, mounts
        self._id, self.thread, _, number, architecture, _, *self._arguments = struct.unpack("QIIiIQ6Q", data.raw)
        self.kind, self._paths = _BY_NUMBER[number] if architecture == _ARCHITECTURE else ("unknown", [])
        self.view = f"/proc/{self.thread}/root"

    def resume(self) -> None:
        result = libc.ioctl(self._listener, ctypes.c_ulong(_SEND), struct.pack("QqiI", self._id, 0, 0, _CONTINUE))
        if ctypes.get_errno() != errno.ENOENT:  # That only means that the caller has been killed.
            checked(result)

    def flags(self) -> int:
        """Return the flags of an open or a rename, or else 0."""
        if self.kind == "open":
            return int(self._arguments[(self._paths[0][1] or 0) + 1])
        if self.kind == "openat2":
            return int.from_bytes(self._memory(self._arguments[2], 8), "little")
        if self.kind == "creat":
            return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        return int(self._arguments[4]) if self.kind == "renameat2" else 0

    def paths(self, *, follow: bool) -> list[str]:
        """Return the call's paths on this machine, with no links. `follow` also resolves a link at the end."""
        found = []
        for folder, name in self._paths:
            address = 0 if name is None else self._arguments[name]
            path = os.fsdecode(self._memory(address, 4096).partition(b"\0")[0]) if address else ""
            start = ""
            if not path.startswith("/"):
                handle = _CURRENT_FOLDER if folder is None else ctypes.c_int(self._arguments[folder]).value
                link = "cwd" if handle == _CURRENT_FOLDER else f"fd/{handle}"
                start = os.readlink(f"/proc/{self.thread}/{link}").rstrip("/")
            found.append(self._on_this_machine(self._resolve(start, path, follow=follow)))
        return found

    def _on_this_machine(self, path: str) -> str:
        mount = path
        while mount and mount not in self._mounts:
            mount = mount.rpartition("/")[0]
        return self._mounts.get(mount, "") + path[len(mount) :]

    def _resolve(self, start: str, path: str, *, follow: bool) -> str:
        """Links are followed as the caller sees them, since it has a /tmp and a /proc of its own."""
        here, waiting, links = start, path.rstrip("/").split("/")[::-1], 0
        while waiting and links < _MAX_LINKS:
            name = waiting.pop()
            if name == "..":
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                target = self._link(f"{here}/{name}") if waiting or follow else None
                if target is None:
                    here = f"{here}/{name}"
                else:
                    here = "" if target.startswith("/") else here
                    waiting += target.split("/")[::-1]
                    links += 1
        return here

    def _link(self, path: str) -> str | None:
        if path == "/proc/self":
            return None
        try:
            if path.startswith("/proc/self/"):
                return os.readlink(path.replace("self", str(self.thread), 1))
            return os.readlink(self.view + path)
        except OSError:
            return None

    def _memory(self, address: int, size: int) -> bytes:
        handle = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(handle, size, address)
        finally:
            os.close(handle)
