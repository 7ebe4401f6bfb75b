"""The built-in agent, in real projects in a real sandbox."""

import functools
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.cli.conftest import call, lines
from tests.components import program


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, model):
    folder = tmp_path / "home"
    (folder / ".ssh").mkdir(parents=True)
    (folder / ".ssh/id").write_text("private words")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("BACKSTAY_MODEL", "openai-chat:test")
    for name in [name for name in os.environ if name.upper().startswith(("PIP_", "UV_", "GIT_"))]:
        monkeypatch.delenv(name)
    return folder


def venv(path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    return next(Path(path).glob("lib/*/site-packages"))


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def output_of(command, cli, model):
    model.script = [call("execute", command=command), "Done."]
    assert cli("run", "go").code == 0
    return model.said("tool")[0]


def test_it_fixes_a_failing_test_with_no_flags(cli, model, wall):
    (venv(".venv") / "only_here.py").write_text("FIVE = 5\n")
    Path("calc.py").write_text("def add(a, b):\n    return a - b\n")
    Path("test_calc.py").write_text(
        "import unittest, calc, only_here\nclass T(unittest.TestCase):\n"
        "    def test_add(self): self.assertEqual(calc.add(2, 3), only_here.FIVE)\n"
    )
    test = call("execute", command="python -B -m unittest")
    model.script = [test, call("edit_file", path="calc.py", old="a - b", new="a + b"), test, "Fixed."]
    done = cli("run", "fix the failing test")
    assert (done.code, done.out) == (0, "Fixed.\n") and "  -a - b\n  +a + b\n" in done.err
    before, _, after = model.said("tool")
    assert "-1 != 5" in before and after.endswith("OK\n[exit code 0]")


@pytest.fixture
def index(tmp_path):
    (tmp_path / "index/tiny").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "index/tiny/tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny works')")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.long
def test_it_installs_a_package_after_an_approval_and_then_has_no_network_again(cli, model, wall, index, monkeypatch):
    import pip

    shutil.copytree(Path(pip.__file__).parent, venv(".venv") / "pip")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)  # so that pip knows no other index
    fetch = call("execute", command=f"python -c \"import tiny, urllib.request as r; r.urlopen('{index}')\" 2>&1")
    install = f"python -m pip install --disable-pip-version-check --index-url {index} tiny"
    model.script = [call("execute", command=install, network=True), fetch, "Done."]
    waiting = cli("run", "install tiny")
    assert waiting.code == 3 and not list(Path(".venv").rglob("tiny.py"))
    assert "It may use the network" in cli("approvals").out
    assert cli("approve", waiting.id("approval")).code == 0
    assert "tiny works" in model.said("tool")[1] and "Connection refused" in model.said("tool")[1]


def test_a_commit_needs_an_approval_and_has_the_users_name(cli, model, wall, home):
    (home / ".gitconfig").write_text("[user]\nname = Test User\nemail = user@example.com\n")
    subprocess.run([program("git"), "init", "-q"], check=True)
    commit = "git add shop.py && git commit -qm Shop"
    model.script = [call("execute", command=commit), call("execute", command=commit, write=[".git"]), "Done."]
    waiting = cli("run", "commit")
    assert "Read-only file system" in model.said("tool")[0]
    assert cli("approve", waiting.id("approval")).code == 0
    log = subprocess.run(["git", "log", "--format=%an %ae %s"], capture_output=True, text=True).stdout
    assert log == "Test User user@example.com Shop\n"


def test_approving_from_elsewhere_acts_on_the_runs_folder(cli, model, wall, project, tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    model.script = [call("execute", command=f"pwd > here; echo x > {other}/there", write=[str(other)]), "Done."]
    approval = cli("run", "go", "--store", tmp_path / "s.db").id("approval")
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.delenv("BACKSTAY_MODEL")
    assert f"It may change {other}" in cli("approvals", "--store", tmp_path / "s.db").out
    assert cli("approve", approval, "--store", tmp_path / "s.db").code == 0
    assert (lines(project / "here"), lines(other / "there")) == ([str(project)], ["x"])


def test_toolchains_under_the_home_folder_work_and_the_rest_of_it_is_unseen(cli, model, wall, home, monkeypatch):
    script(home / ".kit/bin/kit", 'cat "$(dirname "$0")/../lib/words"')
    script(home / ".kit/lib/words", "kit works")
    (home / ".kit/credentials").write_text("private words")
    script(home / ".local/share/apps/linked/bin/linked", "echo linked works")
    (home / ".local/share/diary").write_text("private words")
    (home / ".local/bin").mkdir()
    (home / ".local/bin/linked").symlink_to("../share/apps/linked/bin/linked")
    script(home / ".env/shims/shimmed", f"exec {home}/.env/versions/1/shimmed")
    script(home / ".env/versions/1/shimmed", "echo shimmed works")
    folders = [home, home / ".kit/bin", home / ".local/bin", home / ".env/shims", os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("MY_TOKEN", "private words")
    said = output_of(f"kit; linked; shimmed; env; grep -r private {home}; touch {home}/.kit/bin/x", cli, model)
    assert all(f"{name} works" in said for name in ("kit", "linked", "shimmed"))
    assert "private words" not in said and "Read-only file system" in said


def test_an_active_environment_outside_the_folder_is_used(cli, model, wall, home, monkeypatch):
    (venv(home / "envs/one") / "only_here.py").write_text("print('found')")
    monkeypatch.setenv("VIRTUAL_ENV", str(home / "envs/one"))
    assert output_of("python -c 'import only_here'", cli, model) == "found\n[exit code 0]"


def test_links_in_the_folder_bring_nothing_in_from_outside(cli, model, wall, home, project, monkeypatch):
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/pyvenv.cfg").write_text(f"home = {home}/.ssh\n")
    for link in (".venv/bin/python", "AGENTS.md"):
        Path(link).symlink_to(home / ".ssh/id")
    Path("tools").symlink_to(home / ".ssh")
    monkeypatch.setenv("PATH", f"{project}/tools:{project}/.venv/bin:{os.environ['PATH']}")
    assert "No such file" in output_of(f"cat {home}/.ssh/id", cli, model)
    assert "private words" not in str(model.requests)


def test_a_made_up_interpreter_in_the_folder_brings_nothing_in(cli, model, wall, home, project, tmp_path):
    (tmp_path / "alias").symlink_to(project)
    for name in (".venv/pyvenv.cfg", "fake/lib/python3/os.py", "fake/bin/python"):
        script(Path(name), f"home = {tmp_path}/alias/fake/bin")
    Path("fake/share").symlink_to(home / ".ssh")
    assert "No such file" in output_of(f"cat {home}/.ssh/id", cli, model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_it_reads_each_agents_md_of_the_repository(cli, model, project, monkeypatch, encoding):
    for folder in (".git", "part"):
        Path(folder).mkdir()
    (project.parent / "AGENTS.md").write_text("outside")
    Path("AGENTS.md").write_bytes("Café first\r\nthen".encode(encoding))
    Path("part/agents.md").write_text("inner rule")
    monkeypatch.chdir("part")
    cli("run", "hi")
    (told,) = model.said("system")
    assert told.index("Café first\nthen") < told.index("inner rule") and "outside" not in told


def test_with_no_isolation_it_says_so_and_every_command_asks(cli, model, monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("sh", "bash"):
        (tmp_path / "bin" / name).symlink_to(program(name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    model.script = [call("write_file", path="a", content="x"), call("execute", command="echo y > b"), "Done."]
    waiting = cli("run", "go")
    assert "not isolated" in waiting.err and "apt install bubblewrap" in waiting.err
    assert "install Docker" in waiting.err and 'backend = "docker"' in waiting.err
    assert (waiting.code, lines("a"), lines("b")) == (3, ["x"], [])
    assert cli("approve", waiting.id("approval")).code == 0 and lines("b") == ["y"]


def test_a_granted_prefix_covers_only_simple_commands_that_ask_for_no_more(cli, model):
    commands = ["touch a", "touch b", "touch c; touch d"]
    model.script = [
        *(call("execute", command=each) for each in commands),
        call("execute", command="touch e", read=["."]),
    ]
    first = cli("run", "go", "--approval", "writes").id("approval")
    assert cli("approve", first, "--grant-prefix", "touch").code == 3
    assert cli("deny", cli("approvals").id("approval")).code == 3
    assert [name for name in "abcde" if Path(name).exists()] == ["a", "b"]


def test_an_approval_shows_what_was_asked_for_before_the_defaults(cli, model):
    model.script = [call("execute", command="true")]
    cli("run", "Go", *model.options, "--approval", "always")
    assert list(cli("approvals", "--json").json[0]["arguments"])[:2] == ["command", "timeout"]


def test_a_command_that_is_partly_undone_is_not_said_to_be_beyond_undoing(cli, model, wall):
    output_of("mkdir node_modules; touch node_modules/x made", cli, model)
    assert Path("made").exists()
    shown = cli("undo", "--yes").err
    assert "Cannot undo all of execute" in shown and "Cannot undo execute" not in shown and not Path("made").exists()


def test_claude_md_is_read_where_a_folder_has_no_agents_md(cli, model, project, monkeypatch):
    (project / ".git").mkdir()
    (project / "web").mkdir()
    for name, text in {"AGENTS.md": "Use tabs.", "CLAUDE.md": "Use spaces.", "web/CLAUDE.md": "Use pnpm."}.items():
        (project / name).write_text(text)
    monkeypatch.chdir(project / "web")
    cli("run", "go")
    (told,) = model.said("system")
    assert "Use tabs." in told and "Use pnpm." in told and "Use spaces." not in told


def test_links_are_followed_in_the_users_skills_and_not_in_the_projects(cli, home, project):
    for name in ("folder", "file", "planted"):
        (home / "dotfiles" / name).mkdir(parents=True)
        (home / "dotfiles" / name / "SKILL.md").write_text(f"---\nname: {name}\ndescription: About {name}.\n---\nGo.\n")
    (home / ".agents/skills/file").mkdir(parents=True)
    (project / ".agents/skills").mkdir(parents=True)
    (home / ".agents/skills/folder").symlink_to("../../dotfiles/folder")
    (home / ".agents/skills/file/SKILL.md").symlink_to(home / "dotfiles/file/SKILL.md")
    (project / ".agents/skills/planted").symlink_to(home / "dotfiles/planted")
    done = cli("skills", "list")
    assert "About folder" in done.out and "About file" in done.out and "About planted" not in done.out
    assert "skills/file" not in done.err
