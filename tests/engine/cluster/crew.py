"""Real `backstay worker` processes, and a link to the database that can go silent."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.components import ROOT


class Crew(contextlib.ExitStack):
    """Starts workers of one app, and kills those that are left at the end."""

    def __init__(self, app, **environment):
        super().__init__()
        self._app, self._environment = app, os.environ | {name: str(value) for name, value in environment.items()}

    def start(self, stores, *flags, prefix=()):
        """One worker on each of these stores. Returns when they are all driving. Each has `owner` and `log`."""
        workers = []
        for store in stores:
            command = [*prefix, sys.executable, "-m", "backstay", "worker", "--json", "--app", self._app]
            command += ["--store", store]
            log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
            self.callback(lambda log=log: sys.stderr.write(Path(log.name).read_text()))
            pipes = {"stdout": subprocess.PIPE, "stderr": log}
            worker = self.enter_context(subprocess.Popen([*command, *flags], cwd=ROOT, env=self._environment, **pipes))
            worker.log = Path(log.name)
            workers.append(worker)
            self.callback(worker.kill)
        for worker in workers:
            worker.owner = json.loads(worker.stdout.readline())["worker"]
        return workers


class Link(contextlib.ExitStack):
    """Relays a PostgreSQL socket. While `silent` it passes nothing on and closes nothing, as a cut cable does."""

    def __init__(self, server_folder):
        super().__init__()
        self.folder = self.enter_context(tempfile.TemporaryDirectory(prefix="link-", dir="/tmp"))
        self.silent, self._closed = False, False
        self._target, self._peers = f"{server_folder}/.s.PGSQL.5432", {}
        self._door = self.enter_context(socket.socket(socket.AF_UNIX))
        self._door.bind(f"{self.folder}/.s.PGSQL.5432")
        self._door.listen(64)
        relay = threading.Thread(target=self._relay, daemon=True)
        relay.start()
        self.callback(relay.join)
        self.callback(setattr, self, "_closed", True)

    def cut(self):
        self.silent = True

    def mend(self):
        self.silent = False

    def _relay(self):
        was_silent = False
        while not self._closed:
            if was_silent and not self.silent:  # no connection outlives the cut
                self._drop(*self._peers)
            was_silent = self.silent
            for source in select.select([] if was_silent else [self._door, *self._peers], [], [], 0.05)[0]:
                try:
                    if source is self._door:
                        source, far = self._door.accept()[0], socket.socket(socket.AF_UNIX)
                        self._peers |= {source: far, far: source}
                        far.connect(self._target)
                    elif source in self._peers:
                        self._peers[source].sendall(data := source.recv(1 << 16))
                        if not data:
                            raise ConnectionError
                except OSError:
                    self._drop(source, self._peers[source])
        self._drop(*self._peers)

    def _drop(self, *ends):
        for end in ends:
            del self._peers[end]
            end.close()
