"""The commands under `backstay memory`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from backstay.cli import apps
from backstay.cli.console import format_time, note, one_line
from backstay.cli.options import Common, Limit, argument, option
from backstay.cli.piped import prompt_from
from backstay.memory import Item, Scope


@dataclass(frozen=True)
class ScopeOptions:
    """The options that say whose memory is meant."""

    caller: Annotated[str | None, option("ID", "This caller's memory.")] = None
    agent: Annotated[str | None, option("NAME", "This agent's. The built-in agent's memory has no agent.")] = None
    tenant: Annotated[str | None, option("NAME", "This tenant's.")] = None

    def scope(self) -> Scope:
        """Return the scope that the options name."""
        return Scope(tenant=self.tenant, caller=self.caller or "", agent=self.agent or "")


def add(
    common: Common, owner: ScopeOptions, text: Annotated[list[str] | None, argument("Piped input joins it.")] = None
) -> None:
    """Keep a fact."""
    from backstay.cli.config import settings

    fact = prompt_from(text).strip()
    found = apps.load(common)
    unused = common.app is None and owner == ScopeOptions() and not settings.load(Path.cwd()).agent(None).get("memory")
    with apps.open_runtime(found, drive="none", callbacks={}, agents={}) as rt:
        id = rt.memory.add(fact, scope=owner.scope())
    common.print_result({"id": id}, id)
    if unused:
        note("The built-in agent reads this once backstay.toml has memory = true.", "yellow")


def search(
    common: Common, owner: ScopeOptions, query: Annotated[list[str], argument("Any words.")], limit: Limit = 20
) -> None:
    """Search one scope's memory, best first."""
    with apps.open_idle(apps.load(common)) as rt:
        found = rt.memory.search(" ".join(query), scope=owner.scope(), k=limit)
    _show(common, found, f"Nothing matches in this scope. `{common.command('memory', 'list')}` shows every scope.")


def list_(common: Common, owner: ScopeOptions, limit: Limit = 20) -> None:
    """List what is remembered, newest first; of every scope unless one is named."""
    with apps.open_idle(apps.load(common)) as rt:
        found = rt.memory.list(scope=None if owner == ScopeOptions() else owner.scope(), limit=limit)
    _show(common, found, "Nothing is remembered.")


def forget(common: Common, item: Annotated[str, argument("An item's id.")]) -> None:
    """Remove an item from memory. The thread that it came from stays."""
    with apps.open_idle(apps.load(common)) as rt:
        id = rt.complete_id("memory", item)
        rt.memory.forget(id)
    common.print_result({"forgotten": id}, f"Forgot {id}.")


def _show(common: Common, items: list[Item], if_empty: str) -> None:
    def scope(item: Item) -> str:
        parts = {"caller": item.scope.caller, "agent": item.scope.agent, "tenant": item.scope.tenant}
        return " ".join(f"{name}={value}" for name, value in parts.items() if value) or "-"

    rows = ((each.id, each.kind, format_time(each.at), scope(each), one_line(each.text, 200)) for each in items)
    common.print_list(items, ("ITEM", "KIND", "DATE", "SCOPE", "TEXT"), rows, if_empty)
