import asyncio
import json
import os
import subprocess
import sys
import warnings

import pytest

from backstay.core.errors import DefinitionError
from backstay.journal import location
from backstay.sandbox import Mount, SandboxError, SandboxUnavailable, docker, podman, view
from tests.sandbox.conftest import IMAGE
from tests.waiting import until


@pytest.mark.long
async def test_a_container_is_kept_started_again_and_made_again(engine, podman_cli):
    def find():
        return engine(name="acme~thread 7", image=IMAGE)

    box = find()
    await asyncio.gather(box.write("kept", b"1"), find().entries())
    assert await find().read("kept") == b"1"
    podman_cli("stop", box.name)
    assert await box.read("kept") == b"1"
    with pytest.raises(SandboxUnavailable, match="other options"):
        await engine(name="acme~thread 7", image=IMAGE, network="host").entries()
    find().remove()
    assert box.name not in podman_cli("ps", "--all")
    assert await box.entries() == []


def test_a_view_of_a_container_is_tied_to_its_machine_even_with_nothing_mounted(engine, podman_cli):
    assert view(engine(name="bare", image=IMAGE), read=["."]).host_folders() == []


@pytest.mark.long
async def test_the_isolation_of_a_container_holds(engine, podman_cli, ordinary, port, monkeypatch):
    work, data, home = ordinary.folder(), ordinary.folder(), ordinary.folder()
    (data / "given").write_text("given\n")
    (home / "diary").write_text("private\n")
    (work / "backstay.toml").write_text("mine")
    ordinary.own(work / "backstay.toml")
    box = engine(name="walls", image=IMAGE, mounts=[f"{work}:/work", f"{data}:/work/data:ro"])
    assert box.mounts == [Mount(work, "/work"), Mount(data, "/work/data", writable=False)]
    connect = f"nc 127.0.0.1 {port} -e true && echo connected"
    result = await box.execute(f"cat data/given {home}/diary; touch made data/made; echo x >backstay.toml; {connect}")
    assert "given" in result.output and "private" not in result.output and "connected" not in result.output
    assert (work / "made").exists() and not (data / "made").exists()
    assert (work / "backstay.toml").read_text() == "mine"
    with pytest.raises(SandboxError, match=r"^permission_denied"):
        await box.write("data/made", b"")

    other = engine(name="open", image=IMAGE, network="host", user=1234, workdir="/bin")
    assert (await other.execute(f"id -u; {connect}")).output == "1234\nconnected\n"

    monkeypatch.setattr(location, "_opened", {str(work / "agents.db")})
    with pytest.raises(SandboxUnavailable, match=r"agents\.db"):
        await box.execute("true")


@pytest.mark.long
def test_a_command_dies_with_its_parent(engine, podman_cli, ordinary):
    work = ordinary.folder()
    box = f"{engine.__name__}(name='orphan', image='{IMAGE}', mounts=['{work}:/work'])"
    code = f"import asyncio, backstay.sandbox as s; asyncio.run(s.{box}.execute('sleep 77 & touch up; wait'))"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        until((work / "up").exists)
        assert "sleep 77" in podman_cli("exec", "orphan", "ps")
        parent.kill()
    until(lambda: "sleep 77" not in podman_cli("exec", "orphan", "ps"))


async def test_a_limit_is_enforced_or_reported(engine, podman_cli):
    box = engine(name="limited", image=IMAGE, memory="64m", cpus=0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = (await box.execute("cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max")).output
    assert [str(warning.message) for warning in caught] == box.unenforced
    reported = " ".join(box.unenforced)
    assert ("memory" in reported, "cpus" in reported) == (str(2**26) not in seen, "50000 100000" not in seen)


async def test_a_container_that_someone_else_made_is_left_alone(engine, podman_cli):
    podman_cli("create", "--name=theirs", "--network=none", IMAGE, "true")
    with pytest.raises(SandboxUnavailable, match="did not make"):
        engine(name="theirs", image=IMAGE).remove()
    assert json.loads(podman_cli("inspect", "theirs"))


async def test_a_missing_image_is_named(engine, podman_cli):
    with pytest.raises(SandboxUnavailable, match="localhost/absent"):
        await engine(name="none", image="localhost/absent", run_args=["--pull=never"]).entries()


@pytest.mark.parametrize("options", [{"mounts": ["."]}, {"mounts": {"absent": "/a"}}, {"workdir": "a"}, {"cpus": 0}])
def test_a_wrong_option_is_refused_at_once(options):
    for engine in (podman, docker):
        with pytest.raises(DefinitionError):
            engine(name="box", image=IMAGE, **options)


async def test_the_proxies_of_dockers_client_stay_outside(docker_cli, port):
    proxy = f"http://ann:password@127.0.0.1:{port}"
    (docker_cli / "config.json").write_text(json.dumps({"proxies": {"default": {"httpProxy": proxy}}}))
    box = docker(name="p", image=IMAGE)
    seen = (await box.execute("env")).output
    box.remove()
    assert "PATH=" in seen and "password" not in seen


async def test_docker_says_when_its_engine_is_not_running(docker_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    with pytest.raises(SandboxUnavailable, match="docker does not work here"):
        await docker(name="box", image=IMAGE).entries()


def test_docker_mounts_nothing_over_the_network(docker_cli, root, port, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{port}")
    with pytest.raises(SandboxUnavailable, match="over the network"):
        docker(name="box", image=IMAGE, mounts={root: "/work"})._local_options()


@pytest.mark.parametrize(
    ("info", "user", "is_ours"),
    [
        ({"SecurityOptions": ["name=seccomp"]}, None, True),
        ({"SecurityOptions": ["name=seccomp"]}, "root", False),
        ({"SecurityOptions": ["name=rootless"]}, None, False),
        ({"OperatingSystem": "Docker Desktop"}, None, False),
    ],
)
def test_an_engine_that_runs_as_root_writes_mounts_as_our_user(root, monkeypatch, info, user, is_ours):
    box = docker(name="box", image=IMAGE, mounts={root: "/work"}, user=user)
    answers = {"context": b"unix:///socket\n", "info": json.dumps(info).encode()}  # No such engine can run in a test.
    monkeypatch.setattr(box, "_run_or_raise", lambda command, *_: answers[command])
    assert (f"--user={os.getuid()}:{os.getgid()}" in box._local_options()) == is_ours
