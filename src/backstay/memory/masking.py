"""Masks what a search of memory gives to a provider's embeddings and to a reranker."""

from collections.abc import Mapping, Sequence

import msgspec

from backstay.core.agent import Agent
from backstay.core.caller import Caller, RunInfo
from backstay.engine import inherited_hooks
from backstay.journal import runs
from backstay.journal.hook_coverage import is_masked
from backstay.journal.store import Connection, Store
from backstay.loop.request_mask import RequestMask
from backstay.memory.memories import Item, Scope


def mask_for_host(agents: Mapping[str, Agent], scope: Scope) -> RequestMask | None:
    """Return the mask for a search that no run makes, from the hooks of the agents that may have this memory."""
    owners = [
        agent
        for agent in agents.values()
        if any(each.memory is not None and scope.agent in ("", each.name) for each in agent.with_subagents(agents))
    ]
    caller = Caller(scope.caller, tenant=scope.tenant)
    return inherited_hooks.mask_for(
        RunInfo("", "", scope.agent, caller, None, ""), inherited_hooks.request_hooks_of(owners, agents)
    )


async def sendable(store: Store, mask: RequestMask | None, items: Sequence[Item]) -> dict[int, Item]:
    """Return the items that may be sent, masked, by their index. With no mask, those of a masked run may not be."""
    if mask:
        return {index: await _masked(mask, item) for index, item in enumerate(items)}

    def masked_runs(db: Connection) -> set[str]:
        records = (runs.find(db, run) for run in {item.run for item in items} if run)
        return {record.id for record in records if record and is_masked(db, record)}

    withheld = await store.read(masked_runs) if items else set()
    return {index: item for index, item in enumerate(items) if item.run not in withheld}


async def _masked(mask: RequestMask, item: Item) -> Item:
    speaker = item.speaker and await mask.text(item.speaker)
    return msgspec.structs.replace(item, text=await mask.text(item.text), speaker=speaker)
