"""Take one sample of one contender, in a new process with a new store. A sample is a dict of figures."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .environments import CACHE, ROOT

TIMEOUT_SECONDS = 900
# Contenders see none of the user's keys, proxies or Python settings, and export no telemetry.
ENVIRONMENT = {
    "PATH": os.environ.get("PATH", os.defpath),
    "OPENAI_API_KEY": "unused",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class SampleError(Exception):
    """The contender crashed, timed out or gave a wrong answer."""


@dataclass(frozen=True)
class Contender:
    name: str
    python: Path
    base_url: str

    @contextmanager
    def process(self, mode, size, folder, wrapper=()):
        module = f"benchmarks.contenders.{self.name.replace('-', '_')}"
        command = [*wrapper, self.python, "-m", module, mode, str(size), self.base_url, folder]
        with (
            (folder / "stderr").open("w") as stderr,
            subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=stderr) as child,
        ):
            timer = threading.Timer(TIMEOUT_SECONDS, child.kill)
            timer.start()
            try:
                yield child
            finally:
                timer.cancel()
                child.kill()

    def run(self, mode, size, folder, wrapper=()):
        """The figures that the process prints, and the wall time from its launch until it printed them."""
        launched, figures = time.perf_counter(), None
        with self.process(mode, size, folder, wrapper) as child:
            for line in child.stdout:
                if line.startswith(b'{"'):
                    figures = json.loads(line) | {"launch_s": time.perf_counter() - launched}
            if child.wait() or figures is None:
                raise failure(child, folder)
        return figures


def failure(child, folder):
    return SampleError(f"exit {child.returncode}\n{(folder / 'stderr').read_text(errors='replace')[-2000:]}")


@contextmanager
def model_server():
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.scripted_model"], cwd=ROOT, stdout=subprocess.PIPE
    ) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()


@contextmanager
def scratch():
    """Under the cache folder, because the temporary folder is often in memory, where an fsync costs nothing."""
    with tempfile.TemporaryDirectory(prefix="sample-", dir=CACHE) as folder:
        Path(folder, "store").mkdir()
        yield Path(folder)


def steps(contender, count):
    with scratch() as folder:
        figures = contender.run("steps", count, folder)
        stored = sum(file.stat().st_size for file in (folder / "store").rglob("*") if file.is_file())
    return figures | {
        "cpu_ms": figures["cpu_s"] * 1000 / count,
        "wall_ms": figures["wall_s"] * 1000 / count,
        "store_mb": stored / 1e6,
        "store_ratio": stored / figures["transcript_bytes"],
    }


def many(contender):
    with scratch() as folder:
        return contender.run("many", 200, folder)


def stream(contender):
    with scratch() as folder:
        figures = contender.run("stream", 300, folder)
    return figures | {
        "cpu_us": figures["cpu_s"] * 1e6 / figures["tokens"],
        "pieces_per_token": figures["pieces"] / figures["tokens"],
    }


def cold(contender):
    with scratch() as folder:
        return contender.run("cold", 0, folder)


def fsyncs(contender):
    """The difference between a run of 30 steps and one of 10, which leaves out opening and closing."""

    def count(size):
        with scratch() as folder:
            strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=fsync,fdatasync", "-o", folder / "trace"]
            contender.run("steps", size, folder, strace)
            return (folder / "trace").read_text().count("sync(")

    return {"fsyncs": (count(30) - count(10)) / 20}


def kill(contender, trial):
    """`kill -9` a five-step run inside one of its calls, 20 or 100 ms after the effect. A new process resumes it."""
    with scratch() as folder:
        effects = folder / "effects"
        effects.touch()
        with contender.process("start", 5, folder) as child:
            while len(effects.read_text().split()) <= trial % 5:
                if child.poll() is not None:
                    raise failure(child, folder)
                time.sleep(0.003)
            time.sleep(0.1 if trial // 5 % 2 else 0.02)
            child.kill()
        try:
            lost = contender.run("resume", 5, folder)["answer"] != "done 5"
        except SampleError as error:
            print(f"{contender.name} did not resume: {error}", file=sys.stderr)
            lost = True
        counts = Counter(effects.read_text().split())
    return {"trials": 1, "repeated": counts.total() - len(counts), "lost": int(lost)}
