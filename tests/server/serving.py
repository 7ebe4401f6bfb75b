"""`backstay serve` as a process of its own, and a reader of its event streams."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Served:
    """`Served("--app", ..., "--store", ...)`. It takes a free port, and keeps it across restarts."""

    def __init__(self, *arguments, cwd=ROOT, env=None, command=("serve",)):
        self._command = [sys.executable, "-m", "backstay", *command, "--json", *map(str, arguments)]
        self._how, self.port, self.process = {"cwd": cwd, "env": env}, 0, None
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def start(self):
        command = [*self._command, "--port", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, text=True, **self._how)
        line = self.process.stdout.readline()
        assert line.startswith('{"url"'), self.log
        self.url, self.link = json.loads(line).values()
        self.port = int(self.url.rpartition(":")[2])
        return self

    def kill(self):
        self.stop(signal.SIGKILL)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.stdout.close()
        return self.process.wait(60)


def events_in(lines):
    """Each frame's data. An entry's id must be the same in the frame and in the data."""
    id = None
    for line in lines:
        if line.startswith("id: "):
            id = int(line[4:])
        elif line.startswith("data: "):
            event = json.loads(line[6:])
            assert event.get("id") == id
            id = None
            yield event
