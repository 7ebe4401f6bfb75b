"""The concessions that are being made for one request."""

from typing import Any

import msgspec

from backstay.core.endpoint import Request
from backstay.models.concessions import Concessions
from backstay.models.wire import Target


class ConcessionDraft(msgspec.Struct):
    """A request and its concessions so far. `notes` says each new one in words, by its topic."""

    target: Target
    request: Request
    concessions: Concessions
    notes: dict[str, str] = msgspec.field(default_factory=dict)

    def make(self, topic: str, note: str, **changes: Any) -> bool:
        """Change the concessions. Return False if they were so already."""
        changed = msgspec.structs.replace(self.concessions, **changes)
        if changed == self.concessions:
            return False
        self.concessions, self.notes[topic] = changed, note
        return True
