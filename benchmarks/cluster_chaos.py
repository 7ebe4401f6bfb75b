"""Kill, freeze and cut off workers on a real PostgreSQL, and restart it. Exits 1 if any guarantee was broken."""

import argparse
import statistics
import sys
import time

from tests.engine.cluster.chaos import ROUTES, WORKERS, storm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2, help="each has one fault of every kind")
    parser.add_argument("--timeout", type=float, default=3, help="the failure timeout, in seconds")
    parser.add_argument("--concurrency", type=int, default=16, help="of each worker")
    parser.add_argument(
        "--route", choices=ROUTES, default="direct", help="for namespaces, start this with `unshare --net`, as root"
    )
    options, began = parser.parse_args(), time.monotonic()
    outcome = storm(
        options.runs,
        rounds=options.rounds,
        timeout=options.timeout,
        concurrency=options.concurrency,
        route=options.route,
    )
    print(f"{WORKERS} workers, {outcome.runs} runs, {outcome.writes} writes, {time.monotonic() - began:.0f} s")
    print(f"${outcome.billed:.4f} billed under a limit of ${outcome.limit:.4f}\n")
    print(*(f"{count:7}  {what}" for what, count in sorted(outcome.seen.items())), sep="\n")
    print(f"\nSeconds until a run went on elsewhere, with a failure timeout of {options.timeout:g} s")
    for fault, each in outcome.takeovers.items():
        print(f"{len(each):7}  after a {fault}: median {statistics.median(each):.2f}, at most {max(each):.2f}")
    late = [
        f"{seconds:.2f} s" for each in outcome.takeovers.values() for seconds in each if seconds > options.timeout + 2
    ]
    faults = {
        "repeated writes": outcome.repeated,
        "lost runs": outcome.lost,
        "overspent limits": outcome.overspent,
        "late takeovers": late,
        "other faults": outcome.other,
    }
    print()
    for what, found in faults.items():
        print(f"{len(found):7}  {what}", *found[:20], sep="\n")
    return any(faults.values())


if __name__ == "__main__":
    sys.exit(main())
