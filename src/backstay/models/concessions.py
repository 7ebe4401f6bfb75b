"""What is left out of a model's requests because its provider has refused it. `negotiation` finds that out."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import msgspec

from backstay.core.endpoint import ToolSpec
from backstay.core.messages import Document, Image, Message, ToolResult

File: TypeAlias = Image | Document
FileId: TypeAlias = tuple[str, int, int]
SettingPath: TypeAlias = tuple[str, ...]
STREAM: SettingPath = ("stream",)
# Where each protocol takes the schema of the answer.
SCHEMA_MODES: tuple[SettingPath, ...] = (
    ("response_format",),
    ("text", "format"),
    ("output_config", "format"),
    ("generationConfig", "responseJsonSchema"),
)
_MAX_THREADS = 1024


class Concessions(msgspec.Struct, frozen=True, kw_only=True):
    """How requests differ from what the tables of quirks would give."""

    # These hold for the model.
    settings: frozenset[SettingPath] = frozenset()
    limit_field: str = ""  # The name of the output limit, in place of the usual one.
    output_limit: int | None = None
    sends_reasoning: bool | None = None  # Whether earlier turns must, or may not, carry `reasoning_content`.
    plain_tools: tuple[ToolSpec, ...] = ()
    dropped_tools: tuple[ToolSpec, ...] = ()
    takes_instructions: bool = True
    takes_images: bool = True
    takes_pdf: bool = True
    # These hold for one thread.
    files: frozenset[FileId] = frozenset()
    image_side: int | None = None
    # This holds for one request: the output that a rate limit, or the credit, has room for beside its prompt.
    output_room: int | None = None


NONE = Concessions()


class KnownConcessions:
    """The concessions that have worked for one model, kept for the life of the runtime."""

    def __init__(self) -> None:
        self._model = NONE
        self._threads: dict[str, tuple[frozenset[FileId], int | None]] = {}

    def of(self, thread: str) -> Concessions:
        if own := self._threads.get(thread):
            return msgspec.structs.replace(self._model, files=own[0], image_side=own[1])
        return self._model

    def keep(self, thread: str, made: Concessions) -> None:
        self._model = msgspec.structs.replace(made, files=frozenset(), image_side=None, output_room=None)
        if made.files or made.image_side:
            self._threads[thread] = made.files, made.image_side
            if len(self._threads) > _MAX_THREADS:
                del self._threads[next(iter(self._threads))]


def file_id(message: Message, index: int, file: File) -> FileId:
    """Return what tells a file from the thread's others, even from an equal one, wherever compaction moves it."""
    place = message.call if isinstance(message, ToolResult) else str(hash(message.text))
    return place, index, hash(file.data if isinstance(file, Image) else file.pdf)


def files_of(messages: Sequence[Message]) -> Iterator[tuple[FileId, File]]:
    """Yield the images and PDFs of these messages, oldest first."""
    for message in messages:
        for index, part in enumerate(message.parts):
            if isinstance(part, Image) or (isinstance(part, Document) and part.pdf):
                yield file_id(message, index, part), part
