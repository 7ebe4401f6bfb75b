"""Takes a drafted proposal through the gate: chooses among its candidates, and tests that one against the old skill."""

import itertools
from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace

from backstay.core.agent import Agent
from backstay.core.caller import Caller
from backstay.engine.engine import Engine
from backstay.evals.cases import Case
from backstay.evals.sequential import FEWEST_CASES
from backstay.evals.series import choose, gate
from backstay.evals.variants import with_skills
from backstay.learning import proposals
from backstay.learning.proposals import ProposalRecord
from backstay.learning.settings import Learning
from backstay.skills.toolset import skill_toolsets

_MOST_FOR_CHOOSING = 6


async def judge(engine: Engine, learning: Learning, record: ProposalRecord, agent: Agent) -> ProposalRecord:
    """Return the record with the chosen candidate and the gate's verdict on it."""
    location, id = record.location, record.proposal.id
    holders = [
        each
        for each in skill_toolsets(*agent.with_subagents())
        if location.name in await each.available(engine.store, location.tenant)
    ] or skill_toolsets(agent)[:1]

    def agent_with(content: bytes | None) -> Agent:
        skill = location.parse(content) if content else None
        return with_skills(agent, lambda each: each.with_skill(location.name, skill) if each in holders else each)

    simulators, budget = learning.simulators, record.budget
    caller = Caller("", tenant=record.proposal.tenant) if location.tenant else None
    cases = _cases(record, cast(Sequence[Case], learning.cases))
    if record.rivals:
        for_choosing, cases = _split(record, agent, cases)
        candidates, best = [record, *record.rivals], 0
        if for_choosing:
            agents = [agent_with(each.new) for each in candidates]
            best = await choose(engine, id, agents, for_choosing, simulators=simulators, budget=budget, caller=caller)
        chosen = candidates[best]
        record = replace(record, proposal=chosen.proposal, new=chosen.new, rivals=()).but(candidates=len(candidates))
    old, new = agent_with(record.old), agent_with(record.new)
    found = await gate(engine, id, old, new, cases, simulators=simulators, budget=budget, caller=caller)
    return proposals.judged(record, found)


def _cases(record: ProposalRecord, own: Sequence[Case]) -> list[Case]:
    """Return forks of runs and the host's own cases, in turn."""
    both = itertools.zip_longest(
        [Case(run=id) for id in record.cases], [each for each in own if each.id in record.own_cases]
    )
    return [each for pair in both for each in pair if each]


def _split(record: ProposalRecord, agent: Agent, cases: list[Case]) -> tuple[list[Case], list[Case]]:
    """Return the cases for choosing a candidate, and the others for judging it.

    If none can be spared, the runs that the proposer read serve for choosing, since the gate cannot use them anyway.
    """
    usable = [each for each in cases if agent.scorer or each.expected is not None]
    spare = min(len(usable) // 3, len(usable) - FEWEST_CASES, _MOST_FOR_CHOOSING)
    if spare > 0:
        return usable[:spare], usable[spare:]
    read = record.proposal.runs[:_MOST_FOR_CHOOSING] if agent.scorer else ()
    return [Case(run=id) for id in read], cases
