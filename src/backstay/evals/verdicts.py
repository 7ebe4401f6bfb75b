"""The words in which a run and a comparison are judged."""

from typing import Literal, TypeAlias

Verdict: TypeAlias = Literal["accepted", "rejected", "unproven"]
# The endings that the agent's own conduct brings about. Any other may be the provider's, the host's or a person's.
CONDUCT = ("steps", "tool_calls", "guardrail", "invalid_output", "empty_answer", "malformed_call", "truncated")
