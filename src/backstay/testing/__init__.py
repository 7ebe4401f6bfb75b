"""For testing agents: a model that follows a script, and a harness that crashes a run everywhere it can."""

from backstay.testing.crash import crash_test
from backstay.testing.scripted import ScriptedModel, Turn, call

__all__ = ["ScriptedModel", "Turn", "call", "crash_test"]
