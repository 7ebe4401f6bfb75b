"""For testing agents: a model that follows a script, a way to swap it in, and a harness that crashes a run."""

from backstay.testing.crash import crash_test
from backstay.testing.overrides import override
from backstay.testing.scripted import ScriptedModel, Turn, call

__all__ = ["ScriptedModel", "Turn", "call", "crash_test", "override"]
