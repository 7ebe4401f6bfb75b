"""A private network, in which each worker has a namespace of its own, on a bridge with the database.

Use it only in a process that was started with `unshare --net`, so that nothing of the machine's network is touched.
"""

import contextlib
import itertools
import socket
import subprocess

HUB = "10.77.0.1"


def ip(command, within=()):
    subprocess.run([*within, "ip", *command.split()], check=True)


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "This needs a new network namespace."
        self._numbers = itertools.count(2)
        for command in ("link add name hub type bridge", f"address add {HUB}/24 dev hub"):
            ip(command)
        ip("link set dev hub address 02:00:00:00:00:01 up")  # Otherwise its address changes as ports come and go.
        ip("link set dev lo up")

    def machine(self):
        return self.enter_context(Machine(next(self._numbers)))


class Machine(contextlib.ExitStack):
    """A namespace. A command that follows `prefix` runs in it."""

    def __init__(self, number):
        super().__init__()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes))
        holder.stdout.readline()
        self.prefix, self._port = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], f"port{number}"
        ip(f"link add name {self._port} type veth peer name eth0 netns {holder.pid}")
        ip(f"link set dev {self._port} master hub up")
        for command in (f"address add 10.77.0.{number}/24 dev eth0", "link set dev eth0 up", "link set dev lo up"):
            ip(command, self.prefix)

    def cut(self):
        """Drop every packet, both ways. Its link stays up, so neither side is told."""
        ip(f"link set dev {self._port} nomaster")

    def mend(self):
        ip(f"link set dev {self._port} master hub")
