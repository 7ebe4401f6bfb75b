import asyncio

import pytest

import backstay.sandbox
from backstay.sandbox import Sandbox, bubblewrap, from_exec, local, view
from backstay.testing.sandbox import CHECKS, check_sandbox
from tests.sandbox.conftest import IMAGE, run_here

FILE_CHECKS = list(CHECKS[: CHECKS.index("commands_run_or_are_refused") + 1])


class Minimal(Sandbox):
    """A user's backend, with only the methods that the interface demands."""

    def __init__(self, root):
        self.inner = local(root)
        self.root = self.inner.root

    async def resolve(self, path):
        return await self.inner.resolve(path)

    async def stat(self, path):
        return await self.inner.stat(path)

    async def entries(self, path="."):
        return await self.inner.entries(path)

    async def read(self, path, start=0, size=2**24):
        return await self.inner.read(path, start, size)

    async def write(self, path, data):
        await self.inner.write(path, data)

    async def delete(self, path):
        await self.inner.delete(path)


@pytest.mark.long
async def test_local_conforms(root):
    assert await check_sandbox(local(root)) == list(CHECKS)


async def test_bubblewrap_conforms(bwrap, root):
    assert await check_sandbox(bubblewrap(root)) == list(CHECKS)


@pytest.mark.long
async def test_an_exec_function_conforms(root):
    assert await check_sandbox(from_exec(run_here, str(root))) == list(CHECKS)


@pytest.mark.long
async def test_a_container_conforms(engine, ordinary):
    box = engine(name="conformance", image=IMAGE, mounts={ordinary.folder(): "/work"})
    assert await check_sandbox(box) == list(CHECKS)


async def test_a_view_conforms(root):
    assert await check_sandbox(view(local(root), write=["."])) == FILE_CHECKS


async def test_a_backend_with_only_the_required_methods_conforms(root):
    assert await check_sandbox(Minimal(root)) == FILE_CHECKS


async def test_an_async_exec_function_may_add_banners_and_terminal_line_ends(root):
    async def over_a_terminal(command):
        output = await asyncio.to_thread(run_here, command)
        return f"Welcome!\n{output.decode()}Connection closed.\n".replace("\n", "\r\n")

    assert await check_sandbox(from_exec(over_a_terminal, str(root)), FILE_CHECKS) == FILE_CHECKS


async def test_a_faulty_backend_fails_the_suite(root):
    class Faulty(Minimal):
        async def write(self, path, data):
            await super().write(path, data.replace(b"\0", b""))

    with pytest.raises(AssertionError, match="bytes_come_back_as_written"):
        await check_sandbox(Faulty(root))


def test_the_exports_are_pinned():
    assert " ".join(backstay.sandbox.__all__) == (
        "BackgroundCommand Bubblewrap CommandResult Docker FileInfo Mount Podman Sandbox SandboxError "
        "SandboxUnavailable ThreadFolders background_tools bubblewrap docker execute file_tools find_program from_exec "
        "local own_folders podman probe_bubblewrap read_tools start_command view"
    )
    assert backstay.testing.sandbox.__all__ == ["CHECKS", "check_sandbox"]
    assert {tool.name: (tool.effect, list(tool.schema["properties"])) for tool in backstay.sandbox.file_tools} == {
        "ls": ("read", ["path"]),
        "read_file": ("read", ["path", "offset", "limit"]),
        "write_file": ("write", ["path", "content"]),
        "edit_file": ("write", ["path", "old", "new", "all"]),
        "glob": ("read", ["pattern", "path", "ignored"]),
        "grep": ("read", ["pattern", "path", "glob", "regex", "ignore_case", "ignored"]),
    }
    assert [tool.name for tool in backstay.sandbox.read_tools] == ["ls", "read_file", "glob", "grep"]
