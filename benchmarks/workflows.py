"""A workflow's step beside a DBOS workflow's step, and how its cost grows with the run. Exits 1 on a miss.

Each sample is a process of its own, and gives that process's CPU time. A database server's is not counted. Both sides
sync every commit to disk. The step does nothing, and for Backstay it is a write, so it also has an intent.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.postgres import server

from .environments import ROOT, peer

STEP_TARGET = 1 / 3
GROWTH_TARGET = 12
DBOS_ENVIRONMENT = "pydantic-ai-dbos"


@contextlib.contextmanager
def new_store(postgres):
    if postgres:
        with postgres.database() as url:
            yield url
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield str(Path(folder, "store.db"))


def sample(contender, style, steps, postgres):
    python = peer(DBOS_ENVIRONMENT) if contender == "dbos" else sys.executable
    with new_store(postgres) as store:
        command = [python, "-m", f"benchmarks.contenders.{contender}_workflow", store, style, str(steps)]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare_steps(name, postgres, options):
    """Print the CPU of a step in each style, and return whether a target is missed."""
    missed = False
    for style in ("async", "sync"):
        pairs = [
            [sample(each, style, options.steps, postgres)["run"] / options.steps for each in ("backstay", "dbos")]
            for _ in range(options.repeats)
        ]
        ours, theirs = (statistics.median(each) for each in zip(*pairs, strict=True))
        missed |= ours / theirs > STEP_TARGET
        print(
            f"{name}, {style} step: {ours * 1000:.2f} ms, DBOS {theirs * 1000:.2f} ms, "
            f"ratio {ours / theirs:.2f} (target: {STEP_TARGET:.2f})"
        )
    return missed


def compare_lengths(name, postgres, options):
    """Print how much more ten times the steps cost, and return whether a target is missed."""
    missed = False
    for style in ("async", "map"):
        short, long = (
            [sample("backstay", style, steps, postgres) for _ in range(options.repeats)]
            for steps in (options.steps, 10 * options.steps)
        )
        for phase in ("run", "resume"):
            few, many = (statistics.median(each[phase] for each in samples) for samples in (short, long))
            missed |= many / few > GROWTH_TARGET
            print(
                f"{name}, {phase} ({style}): {options.steps:,} steps {few:.2f} s, {10 * options.steps:,} steps "
                f"{many:.2f} s, {many / few:.1f} times (target: {GROWTH_TARGET})"
            )
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "postgres"], default=["sqlite", "postgres"])
    options = parser.parse_args()
    missed = False
    for name in options.stores:
        with server(durable=True) if name == "postgres" else contextlib.nullcontext() as postgres:
            missed |= compare_steps(name, postgres, options)
            missed |= compare_lengths(name, postgres, options)
    return missed


if __name__ == "__main__":
    sys.exit(main())
