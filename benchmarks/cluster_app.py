"""The app that the workers of `benchmarks.cluster` load: the contenders' agent, with a write of 1 KB at each step."""

import os
import random

from backstay import Agent, Model, tool

LETTERS = (b"abcdefghijklmnopqrstuvwxyz     " * 9)[:256]


@tool
async def step(i: int) -> str:
    """Do step i."""
    return random.randbytes(1024).translate(LETTERS).decode()


def bench(url):
    return Agent("bench", model=Model("openai-chat:scripted", base_url=url, api_key="unused"), tools=[step])


if url := os.environ.get("BENCHMARK_MODEL"):
    agent = bench(url)
