"""Tells a command's writes from other people's, by matching its system calls with what inotify reports."""

import os
import stat
import struct

from backstay.sandbox.write_trace.log import BLIND, SKIPPED, Stamp, WriteLog, append, look, stamp_of
from backstay.sandbox.write_trace.syscalls import Syscall, checked, libc

_MODIFY, _ATTRIBUTES, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 4, 8, 0x40, 0x80, 0x100, 0x200
_NAMING = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_OVERFLOW, _IGNORE_UNLINKED = 0x4000, 0x4000000
_WATCHED = _MODIFY | _ATTRIBUTES | _CLOSE_WRITE | _NAMING | _IGNORE_UNLINKED
_NO_REPLACE, _EXCHANGE = 1, 2


class Ownership:
    """Keeps the log of one command. Paths outside `roots`, or inside a folder named in `skipped`, are ignored."""

    def __init__(self, handle: int, roots: list[str], skipped: list[str], since: int) -> None:
        self.inotify = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._handle, self._roots, self._skipped, self._since = handle, roots, set(skipped), since
        self._log = WriteLog(os.pread(handle, os.fstat(handle).st_size, 0))
        self._folders: dict[int, str] = {}
        # For each path: the events that each thread's last call will cause, and how often it is open for writing.
        self._expected: dict[str, dict[int, int]] = {}
        self._writers: dict[str, int] = {}
        self._moving: dict[int, int] = {}
        self._chmodded: set[str] = set()
        self._inodes: set[int] = set()
        # For a folder that is being renamed: the paths under it, which get no events of their own.
        self._carried: dict[str, list[str]] = {}
        self._is_blind = False

    def mark_incomplete(self) -> None:
        """Note that the command may have written more than the log shows."""
        if not self._is_blind:
            self._is_blind = True
            append(self._handle, BLIND)

    def expect(self, call: Syscall) -> None:
        """Note what a paused call is about to do. One that is certain to fail is ignored."""
        self.read_events()
        if call.kind in ("open", "openat2", "creat"):
            self._open(call)
        elif call.kind in ("rename", "renameat2"):
            source, target = call.paths(follow=False)
            if not (call.flags() & _NO_REPLACE and look(call.view + target)):
                self._rename(call, source, target)
            if call.flags() & _EXCHANGE:
                self._rename(call, target, source)
        elif call.kind == "link":
            source, target = call.paths(follow=False)
            self._touch(call, source, 0)
            self._touch(call, target, _CREATE, shared=source in self._log.shared)
        elif call.kind in ("create", "delete"):
            (path,) = call.paths(follow=False)
            if (look(path) is None) == (call.kind == "create"):
                self._touch(call, path, _CREATE if call.kind == "create" else _DELETE)
        elif call.kind == "modify":
            self._touch(call, call.paths(follow=True)[0], _MODIFY)
        elif call.kind == "chmod":
            (path,) = call.paths(follow=True)
            self._touch(call, path, 0)
            self._chmodded.add(path)
        else:
            self.mark_incomplete()

    def read_events(self) -> None:
        """Account for all that has happened at the paths that the command has written."""
        try:
            while True:
                self._account(os.read(self.inotify, 2**16))
        except BlockingIOError:
            pass

    def finish(self) -> None:
        """Note the last state of each path. A write through another hard link has changed it with no event."""
        self.read_events()
        for path in self._expected:
            self._stamp(path)
        self.read_events()

    def _open(self, call: Syscall) -> None:
        flags = call.flags()
        writes = bool(flags & os.O_ACCMODE)
        if flags & os.O_TMPFILE == os.O_TMPFILE or not (writes or flags & (os.O_CREAT | os.O_TRUNC)):
            return
        (path,) = call.paths(follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        if (found := look(path)) is None:
            if not (flags & os.O_CREAT and os.access(call.view + os.path.dirname(path), os.W_OK)):
                return
        elif flags & os.O_EXCL or not (found.st_mode & 0o222 and os.access(call.view + path, os.W_OK)):
            return
        self._touch(call, path, _CREATE if found is None else 0)
        if writes and path in self._expected:
            self._writers[path] = self._writers.get(path, 0) + 1

    def _rename(self, call: Syscall, source: str, target: str) -> None:
        if look(call.view + source) is None:
            return
        if not (self._covers(source) or self._covers(target)):
            self._note_skipped(target)
            return
        swaps = _MOVED_FROM | _MOVED_TO if call.flags() & _EXCHANGE else 0
        self._touch(call, source, _MOVED_FROM | swaps)
        self._touch(call, target, _MOVED_TO | swaps, shared=source in self._log.shared)
        inside = self._inside(call.view + source)
        for rest in inside:
            self._touch(call, source + rest, 0)
            self._touch(call, target + rest, 0, shared=source + rest in self._log.shared)
        for folder in (source, target):
            self._carried.setdefault(folder, []).extend(folder + rest for rest in inside)

    def _inside(self, folder: str) -> list[str]:
        found: list[str] = []
        if not os.path.islink(folder):
            for above, folders, files in os.walk(folder):
                found += [f"{above[len(folder) :]}/{name}" for name in folders + files]
                folders[:] = [name for name in folders if name not in self._skipped]
        return found

    def _covers(self, path: str) -> bool:
        inner = (path[len(root) :] for root in self._roots if path == root or path.startswith(root + "/"))
        return any(self._skipped.isdisjoint(rest.split("/")[:-1]) for rest in inner)

    def _touch(self, call: Syscall, path: str, events: int, *, shared: bool = False) -> None:
        """Note that a call is about to change a path, and which inotify events that will cause."""
        if not self._covers(path):
            self._note_skipped(path)
            return
        is_watched = self._watch(path)
        if path not in self._expected:
            found = look(path)
            is_hard_link = found is not None and found.st_ino in self._inodes and path not in self._log.stamps
            shared = shared or (not is_hard_link and self._log.is_written_by_another(path, found, self._since))
            if found is not None and found.st_nlink > 1:
                self._inodes.add(found.st_ino)
            self._log.note(self._handle, path, stamp_of(found), shared=False)
        if shared or not is_watched:
            self._mark_shared(path)
        self._expected.setdefault(path, {})[call.thread] = events

    def _note_skipped(self, path: str) -> None:
        if "/__pycache__" in path:  # Merely importing a module writes there.
            return
        for root in (root for root in self._roots if path.startswith(root + "/")):
            names = path[len(root) :].split("/")
            depth = next(n for n, name in enumerate(names) if name in self._skipped)
            if (mark := SKIPPED + root + "/".join(names[: depth + 1])) not in self._log.marks:
                self._log.marks.append(mark)
                append(self._handle, mark)

    def _watch(self, path: str) -> bool:
        """Watch the folder that holds a path. Return False if the system has no more watches to give."""
        folder = path if path in self._roots else os.path.dirname(path)
        watch = libc.inotify_add_watch(self.inotify, os.fsencode(folder), _WATCHED)
        self._folders[watch] = folder
        return watch >= 0 or not os.path.isdir(folder)

    def _account(self, data: bytes) -> None:
        changed: dict[str, int] = {}
        start = 0
        while start < len(data):
            watch, mask, cookie, size = struct.unpack_from("iIII", data, start)
            name = os.fsdecode(data[start + 16 : start + 16 + size].rstrip(b"\0"))
            start += 16 + size
            if mask & _OVERFLOW:
                for path in self._expected:
                    self._mark_shared(path)
            elif (path := f"{self._folders.get(watch)}/{name}") in self._expected:
                changed[path] = changed.get(path, 0) | mask
                if not self._explain(path, mask, cookie):
                    self._mark_shared(path)
                for inner in self._carried.pop(path, []) if mask & (_MOVED_FROM | _MOVED_TO) else []:
                    if inner in self._expected:
                        changed[inner] = _MOVED_TO
                        if not self._watch(inner):
                            self._mark_shared(inner)
        for path, mask in changed.items():
            old, new = self._log.stamps[path], self._stamp(path)
            has_new_mode = old and new and old[0] == new[0] and old[1] != new[1] and not stat.S_ISDIR(new[1])
            if has_new_mode and not mask & _NAMING and path not in self._chmodded:
                self._mark_shared(path)

    def _explain(self, path: str, mask: int, cookie: int) -> bool:
        """Return whether one of the command's calls accounts for an event."""
        writers = self._writers.get(path, 0)
        if mask & _CLOSE_WRITE:
            self._writers[path] = max(0, writers - 1)
            return writers > 0
        if mask & _ATTRIBUTES or (mask & _MODIFY and writers):
            return True
        if mask & _MOVED_FROM:
            self._moving[cookie] = self._writers.pop(path, 0)
        elif mask & (_MOVED_TO | _DELETE):
            self._writers[path] = self._moving.pop(cookie, 0)
        for thread, events in self._expected[path].items():
            if events & mask:
                self._expected[path][thread] = events & ~mask
                return True
        return False

    def _mark_shared(self, path: str) -> None:
        """Log that someone else may have written the path too."""
        if path not in self._log.shared:
            self._log.note(self._handle, path, self._log.stamps[path], shared=True)

    def _stamp(self, path: str) -> Stamp:
        if (stamp := stamp_of(look(path))) != self._log.stamps[path]:
            self._log.note(self._handle, path, stamp, shared=False)
        return stamp
