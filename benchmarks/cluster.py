"""Steps a second for 1, 2 and 4 workers, and CPU a step against Pydantic AI with DBOS, on one real PostgreSQL.

Everything runs on this machine, and the server syncs its commits. Exits 1 if a step does not cost 5 times less CPU,
with the server's share or without it. With --tokens it measures only what a step costs when the model streams that
many tokens, one at a time. Linux only.
"""

import argparse
import functools
import os
import signal
import subprocess
import sys
import time

import psutil

from backstay import Runtime
from tests import postgres
from tests.engine.cluster.crew import Crew
from tests.waiting import until

from . import samples, scripted_model
from .cluster_app import bench
from .environments import CACHE, ROOT, python_for

STEPS = 10
TARGET = 5
PEER = "pydantic-ai-dbos"


def cpu(pid):
    """Of a process and its children, those that have ended too."""
    parent, total = psutil.Process(pid), 0
    for process in (parent, *parent.children()):
        try:
            total += sum(process.cpu_times()[:4])
        except psutil.NoSuchProcess:
            return cpu(pid)
    return total


def through_queue(server, model, url, workers, runs, tokens=0):
    """The model is stopped while the runs are submitted, so that the clock sees only the workers."""

    def left():
        return server.execute(f"SELECT count(*) FROM {schema}.threads WHERE ready_at IS NOT NULL")[0][0]

    def clocks():
        written = server.execute("SELECT pg_current_wal_lsn() - '0/0'")[0][0]
        return time.monotonic(), sum(cpu(each.pid) for each in crew), cpu(server.process.pid), int(written)

    with server.store() as store, Crew("benchmarks.cluster_app:agent", BENCHMARK_MODEL=url) as starter:
        crew, schema = starter.start([store] * workers, "--concurrency", "64"), store.rpartition("=")[2]
        with Runtime(store, drive="none") as front:
            agent = bench(url)
            for run in [front.start(agent, "steps=1") for _ in range(8 * workers)]:
                front.wait(run)
            model.send_signal(signal.SIGSTOP)
            started = [front.start(agent, f"steps={STEPS} tokens={tokens}") for _ in range(runs)]
            before = clocks()
            model.send_signal(signal.SIGCONT)
            until(lambda: time.sleep(0.1) or not left(), samples.TIMEOUT_SECONDS)
            wall, ours, theirs, written = (after - was for after, was in zip(clocks(), before, strict=True))
            expected = "".join(scripted_model.words(tokens)) + f"done {STEPS}"
            if (answers := {front.get(run).output for run in started}) != {expected}:
                raise samples.SampleError(f"The runs said {answers}.")
    steps = runs * STEPS
    return steps / wall, (ours * 1000 / steps, theirs * 1000 / steps), written / steps / 1000


@functools.cache
def sample(server, contender, mode, size):
    with server.database() as url, samples.scratch() as folder:
        before = cpu(server.process.pid)
        figures = contender.run(mode, size, folder, ["env", f"BENCHMARK_POSTGRES={url}"])
        return figures["cpu_s"], cpu(server.process.pid) - before


def in_process(server, contender, mode, size):
    """Milliseconds a step in the process and in the server, whose share leaves out what a run of one step takes."""
    (_, opening), (own, served) = sample(server, contender, "steps", 1), sample(server, contender, mode, size)
    steps = size * (STEPS if mode == "many" else 1)
    return own * 1000 / steps, max(0, served - opening) * 1000 / steps


def streaming(server, model, url, options):
    """Two workers, because one that is alone shares no streamed text."""
    print("| Tokens a reply | Workers' CPU a step | PostgreSQL's | WAL a step |\n|--:|--:|--:|--:|")
    for tokens in options.tokens:
        _, (ours, theirs), written = through_queue(server, model, url, 2, options.runs, tokens)
        print(f"| {tokens} | {ours:.2f} ms | {theirs:.2f} ms | {written:.1f} KB |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help=f"of {STEPS} steps, for each number of workers")
    parser.add_argument("--size", type=int, default=200, help="the steps of the one run, and the concurrent runs")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--tokens", type=int, nargs="+", help="in each reply, at 50 a second")
    options = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    pythons = {} if options.tokens else {"backstay": sys.executable, PEER: python_for(PEER)}
    command = [sys.executable, "-m", "benchmarks.scripted_model"]
    with postgres.server(durable=True) as server, subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as model:
        try:
            url = f"http://127.0.0.1:{int(model.stdout.readline())}/v1"
            version = server.execute("SHOW server_version")[0][0].split()[0]
            print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start, PostgreSQL {version}.\n")
            if options.tokens:
                return streaming(server, model, url, options)
            print(
                "| Workers | Steps a second | Workers' CPU a step | PostgreSQL's | WAL a step |\n|--:|--:|--:|--:|--:|"
            )
            queued = {}
            for workers in options.workers:
                rate, queued[workers], written = through_queue(server, model, url, workers, options.runs)
                costs = " | ".join(f"{each:.2f} ms" for each in queued[workers])
                print(f"| {workers} | {rate:.0f} | {costs} | {written:.1f} KB |", flush=True)
            ours, peer = (samples.Contender(name, python, url) for name, python in pythons.items())
            rows = {
                title: [in_process(server, each, mode, options.size) for each in (ours, peer)]
                for mode, title in (
                    ("steps", f"One run of {options.size} steps"),
                    ("many", f"{options.size} runs at once"),
                )
            }
        finally:
            model.kill()
    rows["The same runs, ours through the queue"] = [queued[options.workers[0]], list(rows.values())[-1][1]]
    print("\n| CPU a step, process + PostgreSQL | Backstay | Pydantic AI with DBOS | Process | Both |")
    print("|---|--:|--:|--:|--:|")
    met = True
    for title, (mine, theirs) in rows.items():
        ratios = (theirs[0] / mine[0], sum(theirs) / sum(mine))
        cells = [
            *(f"{own:.2f} + {served:.2f} ms" for own, served in (mine, theirs)),
            *(f"{r:.1f} times" for r in ratios),
        ]
        print(f"| {title} | {' | '.join(cells)} |")
        met &= min(ratios) >= TARGET
    return not met


if __name__ == "__main__":
    sys.exit(main())
