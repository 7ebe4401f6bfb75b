"""What more workers give when PostgreSQL is far away, with no spend limit, one for each tenant, and one for all.

The workers reach the server through a relay that delays every message, so waiting decides and not CPU. If the machine
is busy all the same, raise --delay. The runs are queued beforehand, for 50 tenants. Exits 1 if four workers do less
than three times the work of one, or a step takes more than four round trips. Linux only.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import selectors
import sys
import tempfile
import time
from typing import NamedTuple

import psycopg

from backstay import AsyncRuntime, Caller
from tests import postgres
from tests.engine.cluster.crew import Crew

from .scaling_app import LIMITS, STEPS, agent

TENANTS = 50
CONCURRENCY = 12
LEAST_GAIN = 3
MOST_TRIPS = 4
SOCKET = ".s.PGSQL.5432"
READY_FOR_QUERY = b"Z\0\0\0\5"


class Sample(NamedTuple):
    """`waiting` is the mean number of sessions that wait for a lock."""

    rate: float
    trips: float
    waiting: float


def relay(near, far, delay, trips):
    """Pass on what is sent between two sockets, `delay` seconds late, and count the server's answers."""

    async def forward(reader, writer, counts):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                trips.value += counts and data.count(READY_FOR_QUERY)
                loop.call_later(delay, writer.write, data)
        loop.call_later(2 * delay, writer.close)

    async def join(from_client, to_client):
        from_server, to_server = await asyncio.open_unix_connection(near)
        await asyncio.gather(forward(from_client, to_server, False), forward(from_server, to_client, True))

    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())  # Only `select` waits for less than a millisecond.
    loop.run_until_complete(asyncio.start_unix_server(join, far))
    loop.run_forever()


async def submit(store, count):
    async with AsyncRuntime(store, drive="none") as front:
        for _ in range(0, count, TENANTS):
            callers = [Caller("user", tenant=f"t{number}") for number in range(TENANTS)]
            await asyncio.gather(*(front.start(agent, "Go", caller=caller) for caller in callers))


def measure(db, schema, trips, seconds):
    def clocks():
        (steps,) = db.execute(f"SELECT coalesce(sum(steps), 0) FROM {schema}.ledger").fetchone()
        return time.monotonic(), int(steps), trips.value

    before, waiting = clocks(), []
    while time.monotonic() - before[0] < seconds:
        waiting += db.execute("SELECT count(*) FROM pg_locks WHERE NOT granted").fetchone()
        time.sleep(0.02)
    wall, steps, made = (now - then for now, then in zip(clocks(), before, strict=True))
    return Sample(steps / wall, made / max(1, steps), sum(waiting) / len(waiting))


def trial(server, far, trips, limit, options):
    """Return a sample for each number of workers."""
    samples, warm_up = {}, 1 + options.delay / 5
    with (
        server.store() as store,
        Crew("benchmarks.scaling_app:runtime", BENCHMARK_LIMIT=limit) as crew,
        psycopg.connect(server.url(), autocommit=True) as db,
    ):
        schema = store.rpartition("=")[2]
        remote = f"{store.replace(server.folder, far)}&failure_timeout=30"
        for count in options.workers:
            # A step takes two commits, each of two round trips.
            most = count * CONCURRENCY * (options.seconds + warm_up) / (8 * options.delay / 1000) / STEPS
            queued = f"SELECT count(*) FROM {schema}.runs WHERE status = 'queued'"
            asyncio.run(submit(store, int(most) - (db.execute(queued).fetchone()[0] if samples else 0)))
            crew.start([remote] * (count - max(samples, default=0)), "--concurrency", str(CONCURRENCY))
            time.sleep(warm_up)
            samples[count] = measure(db, schema, trips, options.seconds)
            if not db.execute(queued).fetchone()[0]:
                sys.exit("The queue ran dry, so the figures would be too low.")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=4, help="milliseconds each way")
    parser.add_argument("--seconds", type=float, default=4, help="of each sample")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4], help="in rising order")
    parser.add_argument("--limits", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--fsync", action="store_true", help="have the server sync its commits")
    options = parser.parse_args()
    fork = multiprocessing.get_context("fork")
    trips, met = fork.RawValue("q"), True
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start, {options.delay:g} ms each way.\n")
    print("| Limit | Workers | Steps a second | Gain | Round trips a step | Sessions waiting for a lock |")
    print("|---|--:|--:|--:|--:|--:|")
    with postgres.server(durable=options.fsync) as server, tempfile.TemporaryDirectory(dir="/tmp") as far:
        ends = (f"{server.folder}/{SOCKET}", f"{far}/{SOCKET}")
        (relaying := fork.Process(target=relay, args=(*ends, options.delay / 1000, trips), daemon=True)).start()
        for limit in options.limits:
            samples = trial(server, far, trips, limit, options)
            for count, (rate, made, waiting) in samples.items():
                gain = rate / samples[options.workers[0]].rate
                print(f"| {limit} | {count} | {rate:.0f} | {gain:.1f} | {made:.1f} | {waiting:.2f} |", flush=True)
                met &= made <= MOST_TRIPS and (count < 4 * options.workers[0] or gain >= LEAST_GAIN)
        relaying.kill()
    return not met


if __name__ == "__main__":
    sys.exit(main())
