"""The commands under `backstay memory`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from backstay.cli import apps
from backstay.cli.console import brief, note, when
from backstay.cli.options import Common, Limit, argument, option
from backstay.cli.piped import prompt_from
from backstay.cli.stored import full_id
from backstay.memory import Item, Scope


@dataclass(frozen=True)
class Whose:
    caller: Annotated[str | None, option("ID", "This caller's memory.")] = None
    agent: Annotated[str | None, option("NAME", "This agent's. The built-in agent's memory has no agent.")] = None
    tenant: Annotated[str | None, option("NAME", "This tenant's.")] = None

    def scope(self) -> Scope:
        return Scope(tenant=self.tenant, caller=self.caller or "", agent=self.agent or "")


def add(
    common: Common, whose: Whose, text: Annotated[list[str] | None, argument("Piped input joins it.")] = None
) -> None:
    """Keep a fact."""
    from backstay.cli.config import settings

    fact, found = prompt_from(text).strip(), apps.load(common)
    unused = common.app is None and whose == Whose() and not settings.load(Path.cwd()).agent(None).get("memory")
    with apps.opened(found, "none", callbacks={}, agents={}) as rt:
        id = rt.memory.add(fact, scope=whose.scope())
    common.tell({"id": id}, id)
    if unused:
        note("The built-in agent reads this once backstay.toml has memory = true.", "yellow")


def search(
    common: Common, whose: Whose, query: Annotated[list[str], argument("Any words.")], limit: Limit = 20
) -> None:
    """Search one scope's memory, best first."""
    with apps.looking(apps.load(common)) as rt:
        found = rt.memory.search(" ".join(query), scope=whose.scope(), k=limit)
    _show(common, found, f"Nothing matches in this scope. `{common.command('memory', 'list')}` shows every scope.")


def list_(common: Common, whose: Whose, limit: Limit = 20) -> None:
    """List what is remembered, newest first; of every scope unless one is named."""
    with apps.looking(apps.load(common)) as rt:
        found = rt.memory.list(scope=None if whose == Whose() else whose.scope(), limit=limit)
    _show(common, found, "Nothing is remembered.")


def forget(common: Common, item: Annotated[str, argument("An item's id.")]) -> None:
    """Remove an item from memory. The thread that it came from stays."""
    with apps.looking(apps.load(common)) as rt:
        rt.memory.forget(id := full_id(rt, "mem", item))
    common.tell({"forgotten": id}, f"Forgot {id}.")


def _show(common: Common, items: list[Item], otherwise: str) -> None:
    def scope(item: Item) -> str:
        return " ".join(f"{name}={value}" for name in vars(Whose()) if (value := getattr(item.scope, name))) or "-"

    rows = ((each.id, each.kind, when(each.at), scope(each), brief(each.text, 200)) for each in items)
    common.tabulate(items, ("ITEM", "KIND", "DATE", "SCOPE", "TEXT"), rows, otherwise)
