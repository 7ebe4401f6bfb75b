"""Keeps the place in each of several scripts whose replies may share a thread."""

from collections import defaultdict

from backstay.core.endpoint import Request
from backstay.core.messages import AssistantMessage


class ScriptPlaces:
    """Finds the next line of a script.

    A reply's origin names its script and its line, so the place is kept across crashes and processes. A compaction can
    take the origin away, so the lines that were given are remembered too.
    """

    def __init__(self, model: str) -> None:
        self._model = model
        # For each thread: the script and the line that were given, by how many replies came before.
        self._given: defaultdict[str, dict[int, tuple[str, int]]] = defaultdict(dict)

    def take(self, script: str, request: Request) -> tuple[int, str]:
        """Return the index of the line that answers the request, and the origin that its reply must have."""
        prefix = f"{self._model}/{script}#"
        origins = [message.origin for message in request.messages if isinstance(message, AssistantMessage)]
        replies = request.summarised + len(origins)
        given = {before: line for before, line in self._given[request.thread].items() if before < replies}
        used = [int(origin.removeprefix(prefix)) for origin in origins if origin.startswith(prefix)]
        used += [index for name, index in given.values() if name == script]
        index = max(used, default=-1) + 1
        self._given[request.thread] = given | {replies: (script, index)}
        return index, f"{prefix}{index}"
