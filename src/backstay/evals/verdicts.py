"""The verdicts of a comparison, and the endings of a run that count against its agent."""

from typing import Literal, TypeAlias

Verdict: TypeAlias = Literal["accepted", "rejected", "unproven"]
# The reasons for a run's end that the agent itself causes. Any other may be due to the provider, the host or a person.
CONDUCT = ("steps", "tool_calls", "guardrail", "invalid_output", "empty_answer", "malformed_call", "truncated")
