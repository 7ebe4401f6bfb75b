"""Finds out which files a command wrote, on Linux 5.5 and later.

`launcher` starts a program under `tracer`, a small process of its own. A seccomp filter (`syscalls`) pauses each system
call that changes a file, for just as long as it takes to note the path. inotify then reports what happens at that path,
and whatever no such call explains was done by someone else (`ownership`). The findings go into a `log` as they are
made, so they survive a kill.

The tracer refuses nothing and grants nothing, so it is no part of the isolation. It starts with every command, so its
modules import only each other and a few quick parts of the standard library.
"""
