import os
import pwd
import shlex
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from backstay.core.caller import ToolContext
from backstay.sandbox import docker, from_exec, local, podman, probe_bubblewrap
from tests.components import missing, program
from tests.waiting import until

USER = "backstay-test"
IMAGE = "localhost/backstay-busybox"


def context(progress=lambda text: None):
    return ToolContext("run", "thread", None, None, "call", "key", lambda text, partial: progress(text))


def run_here(command):
    return subprocess.run(command, shell=True, capture_output=True).stdout


class OrdinaryUser:
    """Runs programs as a user who is not root, and has folders for them. Python itself stays as it is."""

    def __init__(self):
        try:
            self.entry = pwd.getpwnam(USER) if os.getuid() == 0 else pwd.getpwuid(os.getuid())
        except KeyError:
            missing(f"there is no user {USER}; run .ci/sandboxes")
        self.base = Path(tempfile.mkdtemp(prefix="backstay-", dir="/tmp"))
        self.own(self.base)
        self.bin = self.folder()

    def own(self, path):
        os.chown(path, self.entry.pw_uid, self.entry.pw_gid)

    def folder(self):
        self.own(path := Path(tempfile.mkdtemp(dir=self.base)))
        return path

    def wrap(self, name, *arguments, **variables):
        switch = [program("setpriv"), f"--reuid={self.entry.pw_uid}", f"--regid={self.entry.pw_gid}", "--clear-groups"]
        environment = ["/usr/bin/env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        line = shlex.join([*switch * (os.getuid() == 0), *environment, program(name), *arguments])
        (self.bin / name).write_text(f'#!/bin/sh\ncd /\nexec {line} "$@"\n')
        (self.bin / name).chmod(0o755)
        return self.bin / name


@pytest.fixture(scope="session")
def ordinary():
    user = OrdinaryUser()
    yield user
    shutil.rmtree(user.base)


@pytest.fixture(scope="session")
def _podman(ordinary):
    """Rootless podman with a store of its own, and an image made from BusyBox."""
    home, busybox = ordinary.folder(), program("busybox")
    variables = {"HOME": home, "XDG_RUNTIME_DIR": ordinary.folder(), "PATH": "/usr/sbin:/usr/bin"}
    options = ("--runtime=runc", "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none")
    wrapper = ordinary.wrap("podman", *options, **variables)
    with tarfile.open(home / "image.tar", "w") as image:
        image.add(busybox, "bin/busybox")
        for name in set(run_here(f"{busybox} --list").decode().split()) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            image.addfile(link)

    def call(*arguments):
        done = subprocess.run([wrapper, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    call("import", home / "image.tar", IMAGE)
    yield call
    call("rm", "--all", "--force", "--time=0")
    call("rmi", "--all", "--force")
    call("system", "migrate")  # ends the process that holds the user namespace


@pytest.fixture
def podman_cli(_podman, ordinary, monkeypatch):
    monkeypatch.setenv("PATH", f"{ordinary.bin}:{os.environ['PATH']}")
    return _podman


@pytest.fixture(scope="session")
def _docker_socket(_podman, ordinary):
    """A socket on which that podman serves Docker's API."""
    path = ordinary.folder() / "docker.sock"

    def is_listening():
        with socket.socket(socket.AF_UNIX) as client:
            return client.connect_ex(str(path)) == 0

    argv = [ordinary.bin / "podman", "system", "service", "--time=0", f"unix://{path}"]
    with subprocess.Popen(argv, start_new_session=True) as service:
        try:
            until(is_listening)
            yield path
        finally:
            os.killpg(service.pid, signal.SIGKILL)


@pytest.fixture
def docker_cli(_docker_socket, podman_cli, tmp_path, monkeypatch):
    """Docker's own client, which can reach only the test's socket. It gives the folder of the client's settings."""
    program("docker")
    for name in [name for name in os.environ if name.startswith("DOCKER_")]:
        monkeypatch.delenv(name)
    (settings := tmp_path / "docker").mkdir()
    monkeypatch.setenv("DOCKER_CONFIG", str(settings))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{_docker_socket}")
    return settings


@pytest.fixture(params=[podman, docker], ids=["podman", "docker"])
def engine(request, podman_cli):
    """`podman` or `docker`. Both keep their containers in one place, so each test's are removed."""
    if request.param is docker:
        request.getfixturevalue("docker_cli")
    yield request.param
    podman_cli("rm", "--all", "--force", "--time=0")


@pytest.fixture
def bwrap():
    if not (probe := probe_bubblewrap()):
        missing(probe.reason)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A home folder of the test's own, with Backstay's folders in it."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    return root


@pytest.fixture
def no_ripgrep(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name in ("sh", "cat", "sleep", "mkdir", "ln", "mkfifo"):
        (folder / name).symlink_to(program(name))
    monkeypatch.setenv("PATH", str(folder))


@pytest.fixture(params=["local", "from_exec"])
def box(request, root):
    """One backend for each way of reaching files."""
    return local(root) if request.param == "local" else from_exec(run_here, str(root))


@pytest.fixture
def port():
    """A server on this machine's loopback. The system accepts connections for it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
