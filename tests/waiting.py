"""Waiting for what another thread or process does. The bound only ends a failure, so it is generous."""

import time

PATIENCE = 120


def until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after {patience} s.")
        time.sleep(0.005)
    return value
