"""What every contender shares: the tool, the command line and the clocks.

    python -m benchmarks.contenders.NAME steps|many|stream|cold|start|resume SIZE BASE_URL FOLDER

A contender hands `main` an async context manager that yields three functions of a run's id and its prompt. `run` and
`resume` return the answer, and `follow` starts a run and yields its text as that arrives. The process prints one JSON
line, and fails if an answer or the number of tool calls is wrong.
"""

import asyncio
import json
import os
import random
import sys
import time
from pathlib import Path

MODE, SIZE, BASE_URL, FOLDER = sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(sys.argv[4])
STORE = os.environ.get("BENCHMARK_POSTGRES") or str(FOLDER / "store" / "state.db")
RESULT_BYTES = 1024
FOLLOWED_RUNS = 10
# Random letters and spaces: zlib takes them to about 0.63 of their size, so they compress less well than prose.
LETTERS = (b"abcdefghijklmnopqrstuvwxyz     " * 9)[:256]
calls = 0


async def step(i: int) -> str:
    """Do step i."""
    global calls
    calls += 1
    if MODE in ("start", "resume"):  # an effect that must not happen twice, then time to be killed in
        with (FOLDER / "effects").open("a") as effects:
            effects.write(f"{i}\n")
        await asyncio.sleep(0.2)
    return random.Random(calls).randbytes(RESULT_BYTES).translate(LETTERS).decode()  # never the same twice


async def shown_by(start):
    """Yield what a run passes to its callback. `start` takes that callback, and returns the run as a coroutine."""
    pieces = asyncio.Queue()
    running = asyncio.create_task(start(pieces.put_nowait))
    running.add_done_callback(lambda _: pieces.put_nowait(None))
    while (piece := await pieces.get()) is not None:
        yield piece
    await running


def transcript_bytes(steps):
    """The size of a run's messages as compact Chat Completions JSON."""
    messages = [{"role": "user", "content": f"steps={steps}"}, {"role": "assistant", "content": f"done {steps}"}]
    for i in range(steps):
        call = {"id": f"call_{i}", "type": "function", "function": {"name": "step", "arguments": f'{{"i": {i}}}'}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "x" * RESULT_BYTES}]
    return len(json.dumps(messages, separators=(",", ":")))


def peak_mb():
    """This program's own high-water mark. `ru_maxrss` would also count the process that it was forked from."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


async def timed(run, *, name, runs, steps, delay=""):
    calls_before, cpu, wall = calls, time.process_time(), time.perf_counter()
    answers = await asyncio.gather(*(run(f"{name}-{n}", f"steps={steps}{delay}") for n in range(runs)))
    clocks = {"cpu_s": time.process_time() - cpu, "wall_s": time.perf_counter() - wall}
    if set(answers) != {f"done {steps}"} or calls - calls_before != runs * steps:
        raise RuntimeError(f"{runs} runs of {steps} steps made {calls - calls_before} calls and said {set(answers)}")
    return clocks | {"peak_mb": peak_mb()}


async def followed(follow, *, name, runs, tokens):
    async def pieces_of(run_id):
        return [piece async for piece in follow(run_id, f"steps=0 tokens={tokens} rate=100") if piece]

    cpu, wall = time.process_time(), time.perf_counter()
    replies = await asyncio.gather(*(pieces_of(f"{name}-{n}") for n in range(runs)))
    clocks = {"cpu_s": time.process_time() - cpu, "wall_s": time.perf_counter() - wall}
    for text in map("".join, replies):
        if text.split()[tokens:] != ["done", "0"]:
            raise RuntimeError(f"A follower of {tokens} tokens was shown {text!r}")
    return clocks | {"peak_mb": peak_mb(), "tokens": runs * tokens, "pieces": sum(map(len, replies))}


async def measure(run, resume, follow):
    if MODE in ("start", "resume"):
        return {"answer": await (run if MODE == "start" else resume)("killed", f"steps={SIZE}")}
    if MODE == "cold":
        return await timed(run, name="cold", runs=1, steps=0) | {"cpu_s": time.process_time()}
    await timed(run, name="warm", runs=1, steps=1)  # late imports, the schema, a connection
    if MODE == "stream":
        await followed(follow, name="warm-stream", runs=1, tokens=3)
        return await followed(follow, name="stream", runs=FOLLOWED_RUNS, tokens=SIZE)
    if MODE == "many":
        return await timed(run, name="many", runs=SIZE, steps=10, delay=" delay_ms=50")
    clocks = await timed(run, name="steps", runs=1, steps=SIZE)
    return clocks | {"transcript_bytes": transcript_bytes(1) + transcript_bytes(SIZE)}


def main(contender):
    async def report():
        async with contender() as (run, resume, follow):
            print(json.dumps(await measure(run, resume, follow)), flush=True)

    asyncio.run(report())
