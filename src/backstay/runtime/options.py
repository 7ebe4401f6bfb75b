"""A runtime's options: the engine's settings, and those of the features."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from backstay.agents.catalog import Catalog
from backstay.core.agent import Agent
from backstay.core.budget import check_amount
from backstay.core.errors import DefinitionError
from backstay.engine.settings import Settings
from backstay.journal.location import default_store, is_url
from backstay.memory import Search
from backstay.undo.files import Undo

if TYPE_CHECKING:
    from backstay.learning.settings import Learning


@dataclass(frozen=True)
class RuntimeOptions(Settings):
    """The checked arguments of a runtime, as `rt.options` gives them.

    Each has the name of its argument. `agents` is a mapping by name, and `callbacks` has `on_wait`, `on_any_wait`
    and `on_end` under the keys "wait", "any_wait" and "end".
    """

    undo: Undo = field(default_factory=Undo)
    search: Search = field(default_factory=Search)
    learning: "Learning | None" = None
    catalog: Catalog | None = None
    capture_content: bool = False
    keep_days: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_amount("keep_days", self.keep_days, positive=True)
        if not isinstance(self.undo, Undo):
            raise DefinitionError(f"undo must be an Undo, as in Undo(snapshots=True), not {self.undo!r:.40}.")
        if self.learning is not None:
            from backstay.learning import Learning

            if not isinstance(self.learning, Learning):
                raise DefinitionError(f"learning must be a Learning, as in Learning(), not {self.learning!r:.40}.")
            object.__setattr__(self, "undo", dataclasses.replace(self.undo, snapshots=self.undo.files))
        if not isinstance(self.catalog, Catalog | None):
            raise DefinitionError(
                f"catalog must be a Catalog, as in Catalog(models={{...}}), not {self.catalog!r:.40}."
            )
        if not isinstance(self.search, Search):
            raise DefinitionError(f"search must be a Search, not {self.search!r:.40}.")
        of_the_engine = {each.name for each in fields(Settings)}
        options = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in of_the_engine}
        object.__setattr__(self, "feature_options", options)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some options changed, and checked again."""
        return dataclasses.replace(self, **changes)

    @property
    def location(self) -> Path | str:
        """Where the store is, also if `store` is None. A string is a URL, which may hold a password."""
        where = default_store() if self.store is None else self.store
        return str(where) if is_url(where) else Path(where).expanduser()

    def skill_folders(self, agents: Iterable[Agent] | None = None) -> list[tuple[Path, ...]]:
        """Return the folders of each `Skills` in the catalog and in these agents, by default the runtime's."""
        from backstay.learning.skill_service import folders_of

        return folders_of(self, self.agents.values() if agents is None else agents)
