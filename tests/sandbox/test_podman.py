import asyncio
import json
import subprocess
import sys
import warnings

import pytest

from backstay.core.errors import DefinitionError
from backstay.journal import location
from backstay.sandbox import Mount, SandboxError, SandboxUnavailable, podman, view
from tests.sandbox.conftest import IMAGE
from tests.waiting import until


async def test_a_container_is_kept_started_again_and_made_again(podman_cli):
    def find():
        return podman(name="acme~thread 7", image=IMAGE)

    box = find()
    await asyncio.gather(box.write("kept", b"1"), find().entries())
    assert await find().read("kept") == b"1"
    podman_cli("stop", box.name)
    assert await box.read("kept") == b"1"
    with pytest.raises(SandboxUnavailable, match="other options"):
        await podman(name="acme~thread 7", image=IMAGE, network="host").entries()
    find().remove()
    assert box.name not in podman_cli("ps", "--all")
    assert await box.entries() == []


def test_a_view_of_a_container_is_tied_to_its_machine_even_with_nothing_mounted(podman_cli):
    assert view(podman(name="bare", image=IMAGE), read=["."]).host_folders() == []


async def test_the_isolation_of_a_container_holds(podman_cli, ordinary, port, monkeypatch):
    work, data, home = ordinary.folder(), ordinary.folder(), ordinary.folder()
    (data / "given").write_text("given\n")
    (home / "diary").write_text("private\n")
    (work / "backstay.toml").write_text("mine")
    ordinary.own(work / "backstay.toml")
    box = podman(name="walls", image=IMAGE, mounts=[f"{work}:/work", f"{data}:/work/data:ro"])
    assert box.mounts == [Mount(work, "/work"), Mount(data, "/work/data", writable=False)]
    connect = f"nc 127.0.0.1 {port} -e true && echo connected"
    result = await box.execute(f"cat data/given {home}/diary; touch made data/made; echo x >backstay.toml; {connect}")
    assert "given" in result.output and "private" not in result.output and "connected" not in result.output
    assert (work / "made").exists() and not (data / "made").exists()
    assert (work / "backstay.toml").read_text() == "mine"
    with pytest.raises(SandboxError, match=r"^permission_denied"):
        await box.write("data/made", b"")

    other = podman(name="open", image=IMAGE, network="host", user=1234, workdir="/bin")
    assert (await other.execute(f"id -u; {connect}")).output == "1234\nconnected\n"

    monkeypatch.setattr(location, "_opened", {str(work / "agents.db")})
    with pytest.raises(SandboxUnavailable, match=r"agents\.db"):
        await box.execute("true")


def test_a_command_dies_with_its_parent(podman_cli, ordinary):
    work = ordinary.folder()
    box = f"podman(name='orphan', image='{IMAGE}', mounts=['{work}:/work'])"
    code = f"import asyncio, backstay.sandbox as s; asyncio.run(s.{box}.execute('sleep 77 & touch up; wait'))"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        until((work / "up").exists)
        assert "sleep 77" in podman_cli("exec", "orphan", "ps")
        parent.kill()
    until(lambda: "sleep 77" not in podman_cli("exec", "orphan", "ps"))


async def test_a_limit_is_enforced_or_reported(podman_cli):
    box = podman(name="limited", image=IMAGE, memory="64m", cpus=0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = (await box.execute("cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max")).output
    assert [str(warning.message) for warning in caught] == box.unenforced
    reported = " ".join(box.unenforced)
    assert ("memory" in reported, "cpus" in reported) == (str(2**26) not in seen, "50000 100000" not in seen)


async def test_a_container_that_someone_else_made_is_left_alone(podman_cli):
    podman_cli("create", "--name=theirs", "--network=none", IMAGE, "true")
    with pytest.raises(SandboxUnavailable, match="did not make"):
        podman(name="theirs", image=IMAGE).remove()
    assert json.loads(podman_cli("inspect", "theirs"))


async def test_a_missing_image_is_named(podman_cli):
    with pytest.raises(SandboxUnavailable, match="localhost/absent"):
        await podman(name="none", image="localhost/absent", run_args=["--pull=never"]).entries()


@pytest.mark.parametrize("options", [{"mounts": ["."]}, {"mounts": {"absent": "/a"}}, {"workdir": "a"}, {"cpus": 0}])
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(DefinitionError):
        podman(name="box", image=IMAGE, **options)
