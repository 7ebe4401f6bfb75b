"""Named, versioned prompt templates. `jinja` renders them, and is imported when the first one is made."""

import copy
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from backstay.context.attachments import attachment
from backstay.core.caller import RunInfo
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.messages import Document
from backstay.core.names import nearest

MAX_FILES = 1000
_ENDINGS = re.compile(r"(?i)(\.(md|txt|prompt|j2|jinja2?))+$")
rendered: ContextVar[list[str]] = ContextVar("rendered")
"""While it is set, each template that is rendered adds its name and version."""


class Template:
    """Jinja text with a name and a version. The default version is a hash of the text.

    Call it to get a string, or give it to an agent as `instructions`.
    """

    def __init__(self, source: str, *, name: str = "template", version: str | int | None = None) -> None:
        from backstay.context import jinja

        if not isinstance(source, str) or not isinstance(name, str):
            raise DefinitionError("A Template takes its text and a name as strings. For files, use Templates(folder).")
        self.name = name
        self.source = source.removeprefix("\ufeff")
        digest = hashlib.sha256(self.source.encode(errors="replace")).hexdigest()[:8]
        self.version = digest if version is None else str(version)
        self._code = jinja.compiled(self.source, self._label)
        self._others: Mapping[str, Template] = {}
        self._values: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"Template({self._label!r})"

    def __call__(self, /, run: RunInfo | Mapping[str, Any] | None = None, **values: Any) -> str:
        """Return the rendered text. A run gives the variables `run`, `caller` and `context`, a mapping its items."""
        from backstay.context import jinja

        def load(name: str) -> Any:
            key = _key(name.replace("\\", "/").removeprefix("./"))
            found = self if name == self._label else self._others.get(key)
            if found is None:
                return None
            rendered.get([]).append(found._label)
            return found._code

        given: Mapping[str, Any]
        if isinstance(run, RunInfo):
            given = {"run": run, "caller": run.caller, "context": run.context}
        elif isinstance(run, Mapping):
            given = run
        else:
            given = {} if run is None else {"run": run}
        return jinja.render(self._label, load, {**self._values, **given, **values})

    def bind(self, /, **values: Any) -> "Template":
        """Return a copy of the template that already has these variables."""
        bound = copy.copy(self)
        bound._values = {**self._values, **values}
        return bound

    def sources(self) -> list[str]:
        """Return its text, followed by the text of each template that it can include.

        :meta private:
        """
        return [self.source, *(other.source for other in self._others.values())]

    @property
    def _label(self) -> str:
        return f"{self.name}@{self.version}"


class Templates(Mapping[str, Template]):
    """Templates that can include one another: the files of a folder, read once, or a dict of names and texts.

    `support@2.md` is version 2 of `support`. `["support"]` is the one with no version, or else the highest.
    """

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, str]) -> None:
        self._named: dict[str, Template] = {}
        for path, text in source.items() if isinstance(source, Mapping) else _files(source):
            name, *version = re.split(r"@(?=[^@/]+$)", _ENDINGS.sub("", path))
            template = Template(text, name=name, version=version[0] if version else None)
            template._others = self
            if self._named.setdefault(_key(path), template) is not template:
                raise DefinitionError(f"Two templates are named {_key(path)!r}. Rename {path!r}.")

    def __getitem__(self, name: str) -> Template:
        key = _key(name)
        versions = [each for each in self._named.values() if each.name.casefold() == key or each._label == name]
        if found := self._named.get(key) or max(versions, key=_order, default=None):
            return found
        raise _NoTemplate(f"There is no template {name!r}.{nearest(key, self._named)} There are: {list(self)!r:.500}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)


class _NoTemplate(DefinitionError, KeyError):
    __str__ = Exception.__str__


def _key(name: str) -> str:
    return _ENDINGS.sub("", name).casefold()


def _order(template: Template) -> list[str]:
    """Return a key that sorts versions by their numbers, so that 10 comes after 9."""
    return [piece.zfill(20) for piece in re.findall(r"\d+|\D+", template.version)]


def _files(folder: object) -> Iterator[tuple[str, str]]:
    if not isinstance(folder, str | os.PathLike) or not os.path.isdir(root := os.path.expanduser(folder)):
        raise DefinitionError(f"{folder!r:.200} is not a folder. Give a folder of templates, or a dict of texts.")
    root = Path(root).resolve()
    count = 0
    for here, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        count += len(names) + len(folders)
        if count > MAX_FILES:
            raise DefinitionError(
                f"{root} holds over {MAX_FILES:,} files. Keep the templates in a folder of their own."
            )
        for path in sorted(Path(here, name) for name in names if _ENDINGS.search(name) and not name.startswith(".")):
            name = path.relative_to(root).as_posix()
            if not Path(os.path.realpath(path)).is_relative_to(root):
                raise DefinitionError(f"The template {name!r} is a link that leads out of {root}. Copy the file in.")
            try:
                content = attachment(path)
            except InvalidInput:
                content = None
            if not isinstance(content, Document) or content.pdf:
                raise DefinitionError(f"The template {name!r} is not readable text, or is too large. Replace it.")
            yield name, content.text
