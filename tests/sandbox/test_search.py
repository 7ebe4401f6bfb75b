import itertools
import time
import tracemalloc
from types import SimpleNamespace

import pytest

from backstay.core.errors import DefinitionError
from backstay.sandbox import SandboxError, execute, from_exec, local, search, view
from backstay.sandbox.tools import glob, grep, ls, read_file, write_file
from tests.components import program
from tests.sandbox.conftest import context, run_here

FILES = {
    ".env": b"KEY=1\n",
    "a.py": b"import os\nprint(a.b)\n",
    "app/[id].tsx": b"-x\n",
    "docs/bom.md": "café\n".encode("utf-8-sig"),
    "docs/latin.md": "un café\r\n".encode("latin-1"),
    "docs/wide.md": "le café".encode("utf-16"),
    "src/deep/c.ts": b"print(axb)\n",
    "src/b.py": b"\nPRINT\n",
    "src/blob.bin": b"\0\1\2print",
    "node_modules/x/i.py": b"print\n",
}


@pytest.fixture(params=["ripgrep", "no_ripgrep", "from_exec"])
def box(request, root):
    for name, data in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    (root / "src/loop").symlink_to("..")
    if request.param == "from_exec":
        return from_exec(run_here, str(root))
    program("rg") if request.param == "ripgrep" else request.getfixturevalue("no_ripgrep")
    return local(root)


async def test_globs(box, root):
    for pattern, expected in {
        "*.py": "a.py src/b.py",
        "./*.py": "a.py",
        "src/*": "src/b.py src/blob.bin",
        "src/**/*.{py,ts}": "src/b.py src/deep/c.ts",
        f"{root}/*/?.[pq]y": "src/b.py",
        "**/deep/**": "src/deep/c.ts",
        "src/deep/": "src/deep/c.ts",
        ".e*": ".env",
        "[id].tsx": "app/[id].tsx",
        "node_modules/**/*.py": "node_modules/x/i.py",
        "absent/*.py": "No files match.",
        "*a" * 100 + "b": "No files match.",
    }.items():
        assert (await glob(box, pattern)).replace("\n", " ") == expected, pattern
    assert await glob(box, "*.py", "src") == "src/b.py"


async def test_lines(box):
    assert await grep(box, "a.b") == "a.py:2:print(a.b)"
    assert await grep(box, "a.b", regex=True) == "a.py:2:print(a.b)\nsrc/deep/c.ts:1:print(axb)"
    assert await grep(box, "print", glob="*.py", ignore_case=True) == "a.py:2:print(a.b)\nsrc/b.py:2:PRINT"
    assert await grep(box, "print", "node_modules") == "node_modules/x/i.py:1:print"
    assert await grep(box, "-x") == "app/[id].tsx:1:-x"
    assert await grep(box, "(?<=KEY=)1", regex=True) == ".env:1:KEY=1"
    assert await grep(box, r"os\sprint", regex=True) == "No matches."
    assert await grep(box, "^$", "src/b.py", regex=True) == "src/b.py:1:"
    assert "set `regex`" in await grep(box, "os|sys")
    everywhere = "docs/bom.md:1:café\ndocs/latin.md:1:un café\ndocs/wide.md:1:le café"
    assert await grep(box, "café") == await grep(box, "café$", regex=True) == await grep(box, "caf") == everywhere


async def test_many_results_are_cut_and_say_so(box, root):
    for n in range(600):
        (root / f"{n:03}.log").write_text("x" * 1000 + "hit" + "x" * 1000)
    files, lines = (await glob(box, "*.log")).split("\n"), (await grep(box, "hit")).split("\n")
    assert (len(files), files[499], len(lines)) == (501, "499.log", 201)
    assert "Only the first" in files[-1] and "Only the first" in lines[-1]
    assert (
        lines[199].startswith("199.log:1:[")
        and "hit" in lines[0]
        and len(lines[0]) < 460
        and "earlier characters left out]" in lines[0]
    )


@pytest.mark.parametrize("pattern", ["(", "a\nb", "", "((a{1000}){1000}){1000}", "a{999999999}", "(" * 400 + ")" * 399])
async def test_a_bad_expression_is_refused(root, pattern):
    with pytest.raises(SandboxError, match=r"^invalid_pattern"):
        await grep(local(root), pattern, regex=True)


async def test_a_runaway_expression_is_stopped(root, monkeypatch):
    monkeypatch.setattr(search, "MATCH_SECONDS", 0.1)
    (root / "f").write_text("a" * 200 + "!")
    with pytest.raises(SandboxError, match=r"^timed_out"):
        await grep(local(root), "^(a|aa)+$", "f", regex=True)


async def test_a_stall_of_the_machine_is_not_blamed_on_the_expression(root, monkeypatch):
    (root / "f").write_text("a")
    stalling = SimpleNamespace(monotonic=itertools.count(step=3).__next__, thread_time=time.thread_time)
    monkeypatch.setattr(search, "time", stalling)
    assert await grep(local(root), "a", "f") == "f:1:a"


async def test_a_view_limits_reads_writes_listings_and_searches(box, root):
    (root / "docs/link.md").symlink_to("../.env")
    limited, ctx = view(box, read=["docs", "src/**/*.ts"], write="out"), context()
    await write_file(ctx, limited, "out/report", "print")
    assert (await ls(limited), await ls(limited, "src")) == ("docs/\nout/\nsrc/", "deep/")
    assert await glob(limited, "*.{py,ts}") == "src/deep/c.ts"
    assert await grep(limited, "print") == "out/report:1:print\nsrc/deep/c.ts:1:print(axb)"
    for call in (
        lambda: read_file(ctx, limited, "docs/link.md"),
        lambda: read_file(ctx, limited, "docs/../src/b.py"),
        lambda: grep(limited, "PRINT", "src/b.py"),
        lambda: ls(limited, "app"),
        lambda: write_file(ctx, limited, "docs/new", ""),
        lambda: write_file(ctx, limited, "outer", ""),
        lambda: write_file(ctx, view(limited, write="."), "docs/new", ""),
        lambda: execute(ctx, limited, "mkdir ran"),
    ):
        with pytest.raises(SandboxError, match=r"^permission_denied"):
            await call()
    assert not (root / "ran").exists()
    with pytest.raises(DefinitionError):
        view(box, read="../beside")


async def test_a_very_long_line_is_searched_to_its_end_in_bounded_memory(root):
    (root / "f").write_text("ab" * 2**22 + "!\n")
    box = local(root)
    assert (await grep(box, "b!", "f")).endswith("ab!")
    assert await grep(box, "^b|^a.*b$", "f", regex=True) == "No matches."
    tracemalloc.start()
    try:
        assert (await grep(box, "^(?:a|b|cc)*", "f", regex=True)).startswith("f:1:abab")
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


async def test_a_name_that_starts_with_a_tilde_is_reached_by_a_dot_also_in_a_view(box):
    limited = view(box, write="*.docx")
    await write_file(context(), limited, "./~$notes.docx", "lock")
    assert await grep(limited, "lock", "./~$notes.docx") == "./~$notes.docx:1:lock"
