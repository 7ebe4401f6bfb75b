"""Kills a process at each boundary of a write or of an undo in turn, goes on in a new one, and checks the end.

A boundary is just before a system call that changes the folder, and each side of a commit. The lives are forks of this
one program, so that they share its imports. Run it as `python -m tests.undo.file_kills SCENARIO FOLDER`.
"""

import collections
import gc
import itertools
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from backstay import Runtime, UndoConflict
from backstay.journal.sqlite import SqliteStore
from backstay.sandbox import Sandbox, local
from backstay.undo.files.contents import Contents
from tests.undo.file_world import agent, edit, sh, tree, write

CALLS = {
    "write": write("new/deep/file", "made\n"),
    "edit": edit("text", "two", "two two"),  # it would show if this were done twice
    "command": sh("echo more >>text"),
    "undo": sh("sed -i s/one/ONE/ text; rm plain; mkdir plain; chmod 755 shut; rm -r shut; ln -s text shut"),
}


class Trap:
    def __init__(self, at):
        self._at, self._count = at, itertools.count()
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "symlink", "fchmod"):
            setattr(os, name, self._before(getattr(os, name), name))
        commit, store = Contents.commit, SqliteStore.write

        def committing(contents):
            commit(contents)
            self.step()

        async def storing(self_, work, *, durable=True, **how):
            if durable:
                self.step()
            result = await store(self_, work, durable=durable, **how)
            if durable:
                self.step()
            return result

        Contents.commit, SqliteStore.write = committing, storing

    def step(self):
        if next(self._count) == self._at:
            os.kill(os.getpid(), signal.SIGKILL)

    def _before(self, function, name):
        def trapped(*arguments, **named):
            if name == "fchmod" or any(value is not None for key, value in named.items() if "dir_fd" in key):
                self.step()
            return function(*arguments, **named)

        return trapped


def life(folder, coder, work, kill_at=None):
    """The exit code of a process that does the work: what that returns, or -9."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        with Runtime(folder / "agents.db", resources={Sandbox: lambda run: local(folder / "root")}) as rt:
            rt.runs()
            if kill_at is not None:
                Trap(kill_at)
            os._exit(work(rt) or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def once(scenario, folder, at):
    (root := folder / "root").joinpath("shut").mkdir(parents=True)
    for name in ("text", "plain", "shut/inner"):
        (root / name).write_text("one\ntwo\nthree\n")
    (root / "shut").chmod(0o555)
    start, coder = tree(root), agent(CALLS[scenario])

    def run(rt):
        assert rt.run(coder, "Work", run_id="r").output == "Done."

    def undo(rt):
        assert not rt.undo("r").partial

    def finish_the_write(rt):
        run(rt)
        (result,) = (message for message in rt.messages(rt.get("r").thread) if message.role == "tool")
        done = {
            "write": {"new": ("folder", 0o755, None), "new/deep": ("folder", 0o755, None)}
            | {"new/deep/file": ("file", 0o644, b"made\n")},
            "edit": {"text": ("file", 0o644, b"one\ntwo two\nthree\n")},
            "command": {"text": ("file", 0o644, b"one\ntwo\nthree\nmore\n")},
        }[scenario]
        if result.outcome == "ok":
            assert tree(root) == start | done, tree(root)
            undo(rt)
            return 11 if result.text.startswith("Wrote") else 10
        assert scenario == "command" and result.outcome == "interrupted", result
        if tree(root) == start:
            assert "No file differs" in result.text
            return 12
        assert tree(root) == start | done and "another's: text." in result.text, result
        try:
            rt.undo("r")
        except UndoConflict:
            rt.undo("r", force=True)
            return 13
        raise AssertionError("An unattributed change was undone without force.")

    def finish_the_undo(rt):
        undo(rt)
        assert tree(root) == start, tree(root)
        assert not rt.redo("r").partial and tree(root) == left
        undo(rt)
        return 10

    if scenario == "undo":
        assert life(folder, coder, run) == 0
        (root / "text").write_text("ONE\ntwo\nthree\nmine\n")
        start["text"], left = ("file", 0o644, b"one\ntwo\nthree\nmine\n"), tree(root)
    if (code := life(folder, coder, undo if scenario == "undo" else run, at)) == 0:
        return None
    assert code == -signal.SIGKILL
    code = life(folder, coder, finish_the_undo if scenario == "undo" else finish_the_write)
    assert code >= 10 and tree(root) == start, f"After a kill at boundary {at}: {tree(root)}"
    return {10: "whole", 11: "reconciled", 12: "nothing", 13: "unattributed"}[code]


def warm_up():
    """Load what a run and an undo load late, once and not in each life."""
    with (
        tempfile.TemporaryDirectory() as root,
        tempfile.TemporaryDirectory() as folder,
        Runtime(Path(folder, "agents.db"), resources={Sandbox: lambda run: local(root)}) as rt,
    ):
        assert rt.undo(rt.run(agent(CALLS["write"], CALLS["command"]), "Work")).reverted
    gc.freeze()


if __name__ == "__main__":
    warm_up()
    os.umask(0o022)
    ends = (once(sys.argv[1], Path(sys.argv[2], str(at)), at) for at in itertools.count())
    print(*(f"{end}={count}" for end, count in collections.Counter(itertools.takewhile(bool, ends)).items()))
