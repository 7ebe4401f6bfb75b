"""A tool as a provider is sent it, which maps arguments between its own names and those that the model is shown."""

from collections.abc import Mapping
from typing import Any

import msgspec

from backstay.core.endpoint import ToolSpec
from backstay.models.schema_parts import alternatives, as_list, as_object


class Fitted(msgspec.Struct, frozen=True):
    """A tool as it is sent. `aliases` maps the names of properties that are refused to those sent in their place."""

    spec: ToolSpec
    original: ToolSpec
    aliases: Mapping[str, str] = msgspec.field(default_factory=dict)

    def restore(self, arguments: str) -> str:
        """Return the arguments that the model wrote, under the tool's own names."""
        return self._renamed(arguments, restores=True)

    def as_sent(self, arguments: str) -> str:
        """Return the arguments of an earlier call, under the names that the model knows."""
        return self._renamed(arguments, restores=False)

    def _renamed(self, arguments: str, *, restores: bool) -> str:
        """Rename keys only where the schema declares them. Values are not parsed, so numbers keep their digits."""
        if not self.aliases:
            return arguments
        root = self.original.schema
        new_names = {alias: name for name, alias in self.aliases.items()} if restores else self.aliases

        def rename(value: msgspec.Raw, schemas: list[Any]) -> object:
            nodes = list(alternatives(schemas, root))
            start = bytes(memoryview(value)[:1])
            if not nodes or start not in b"[{":
                return value
            if start == b"[":
                inner = [each for node in nodes for key in ("items", "prefixItems") for each in as_list(node.get(key))]
                return [rename(item, inner) for item in msgspec.json.decode(value, type=list[msgspec.Raw])]
            declared = [as_object(node.get("properties")) for node in nodes]
            others = [node.get("additionalProperties") for node in nodes]
            others += [each for node in nodes for each in as_object(node.get("patternProperties")).values()]
            given = msgspec.json.decode(value, type=dict[str, msgspec.Raw])
            renamed = {}
            for key, item in given.items():
                new = new_names.get(key, key)
                own = new if restores else key
                inner = [properties[own] for properties in declared if own in properties]
                renamed[new if inner and new not in given else key] = rename(item, inner or others)
            return renamed

        try:
            return msgspec.json.encode(rename(msgspec.json.decode(arguments, type=msgspec.Raw), [root])).decode()
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            return arguments  # The model is told what is wrong with them when the call is checked.
