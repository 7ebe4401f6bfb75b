"""Run Backstay beside its peers, each as durable as it can be and over HTTP, and print markdown tables. Linux only.

Exits with 1 if Backstay misses a target or a sample fails. Sections:

  steps   one run of 200 steps            cold    process start to the first answer
  long    one run of 1,000 steps          fsyncs  disk syncs a step, if strace is installed
  many    200 concurrent runs             kill    kill -9 inside a tool, then resume
  stream  10 followed replies of 300 tokens
"""

import argparse
import math
import os
import platform
import shutil
import sqlite3
import sys
import time
from pathlib import Path

from . import chart, report, samples
from .environments import python_for

# Each section's usual number of samples, and how to take the nth.
SECTIONS = {
    "steps": (5, lambda contender, n: samples.steps(contender, 200)),
    "long": (1, lambda contender, n: samples.steps(contender, 1000)),
    "many": (3, lambda contender, n: samples.many(contender)),
    "stream": (3, lambda contender, n: samples.stream(contender)),
    "cold": (5, lambda contender, n: samples.cold(contender)),
    "fsyncs": (1, lambda contender, n: samples.fsyncs(contender)),
    "kill": (10, samples.kill),
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for option, names in {"--sections": list(SECTIONS), "--contenders": list(report.CONTENDERS)}.items():
        parser.add_argument(
            option, nargs="+", choices=names, default=names, metavar="NAME", help=f"default: {' '.join(names)}"
        )
    usual = ", ".join(f"{section} {repeats}" for section, (repeats, _) in SECTIONS.items())
    parser.add_argument("--repeats", type=int, metavar="N", help=f"samples of each contender (default: {usual})")
    parser.add_argument(
        "--seconds",
        type=float,
        default=math.inf,
        metavar="S",
        help="after a contender's first sample in a section, take only those that fit in this time",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the main figures, as SVG")
    arguments = parser.parse_args()
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if sys.platform != "linux":
        parser.error("the benchmarks read /proc, so they need Linux")
    return arguments


def run_section(section, contenders, repeats, seconds):
    usual, take = SECTIONS[section]
    taken = {contender.name: [] for contender in contenders}
    spent = dict.fromkeys(taken, 0.0)
    for n in range(repeats or usual):
        for contender in contenders:  # interleaved, so that noise falls on all alike
            if n and spent[contender.name] / len(taken[contender.name]) + spent[contender.name] > seconds:
                continue
            began = time.monotonic()
            print(f"{section} {n + 1}/{repeats or usual}: {contender.name}", file=sys.stderr)
            try:
                taken[contender.name].append(take(contender, n))
            except samples.SampleError as error:
                print(f"{contender.name} failed: {error}", file=sys.stderr)
                taken[contender.name].append(None)
            spent[contender.name] += time.monotonic() - began
    return taken


def main():
    arguments = parse_arguments()
    pythons = {name: python_for(name) for name in arguments.contenders}
    print(
        f"{os.cpu_count()} {platform.machine()} cores, load {os.getloadavg()[0]:.1f} at the start, "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}.\n"
    )
    results = {}
    with samples.model_server() as base_url:
        contenders = [samples.Contender(name, python, base_url) for name, python in pythons.items()]
        for section in dict.fromkeys(arguments.sections):
            if section == "fsyncs" and not shutil.which("strace"):
                print("Skipping fsyncs: strace is not installed.", file=sys.stderr)
                continue
            results[section] = run_section(section, contenders, arguments.repeats, arguments.seconds)
            report.print_section(results, section)
    report.print_summary(results, list(pythons))
    if arguments.chart:
        arguments.chart.write_text(chart.svg(results), encoding="utf-8")
    ours = [name for name in pythons if name.startswith("backstay")]
    met = not ours or report.print_verdict(results, ours)
    failed = any(None in taken for section in results.values() for taken in section.values())
    return 0 if met and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
