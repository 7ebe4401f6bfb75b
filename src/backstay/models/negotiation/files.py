"""Concessions for refused images and PDFs: they are scaled, or replaced by a note or by their text."""

from collections.abc import Iterator, Mapping

from backstay.core.messages import AssistantMessage, Document, Image
from backstay.models import media, quirks
from backstay.models.concessions import File, FileId, files_of
from backstay.models.failures import Fault
from backstay.models.negotiation.draft import ConcessionDraft

_MIN_SIDE = 512
_MAX_SINGLE_GUESSES = 4
_ABOUT_IMAGES = r"image|vision|multi-?modal|mmproj|pixels"
_ABOUT_PDFS = r"pdf|document|\bfiles?\b|file_(data|id)|input_file|\bpages\b"
_TEXT_ONLY = r"content.{0,40}(must|should) be a (valid )?string|only (supports? )?text|text[ -]only"
_LACKS_THE_KIND = (
    r"(not|n't|no endpoints found that) support|not (a )?(multi-?modal|vision)|not enabled|only supported by"
    r"|unknown variant|missing data required|(inputs?|images|files|type|vision) (is |are )?(not |un)supported"
    r"|at most 0 |invalid value: 'file'"
)
_ABOUT_ONE_FILE = r"format|media.type|mime|corrupt|decod|animat|encrypt|password"
_TOO_MANY = (
    r"too (many|much)|number of (images|files|documents)|(up to|at most|maximum of|more than) \d+ (image|doc|fil)"
)
_TOO_LARGE = r"dimension|pixel|resolution|patches|too (large|big)|exceed|\d ?[MK]i?B"
_TOO_SMALL = r"too small|must (be|have) (at least|larger)|minimum"


class RefusedFiles:
    """Finds the files that a refusal is about."""

    def __init__(self, draft: ConcessionDraft) -> None:
        self._draft = draft
        self._guesses: dict[str, Iterator[frozenset[FileId]]] = {}  # For each kind of file that a refusal named.

    def omit_newest(self, fault: Fault) -> bool:
        """Omit the newest files at once, if the refusal speaks of files."""
        if not (fault.says(f"{_ABOUT_IMAGES}|pdf") and (files := self._files())):
            return False
        return self._omit(frozenset(self._newest(files) or files))

    def _files(self) -> dict[FileId, File]:
        """Return the files that are still being sent, oldest first."""
        made, target = self._draft.concessions, self._draft.target
        takes = {
            Image: made.takes_images and quirks.takes_images(target.name),
            Document: made.takes_pdf and target.provider.pdf is not None,
        }
        return {
            key: file
            for key, file in files_of(self._draft.request.messages)
            if takes[type(file)] and key not in made.files
        }

    def _newest(self, files: Mapping[FileId, File]) -> list[FileId]:
        """Return those of the files that came after the model's last turn."""
        messages = self._draft.request.messages
        start = max((at for at, each in enumerate(messages) if isinstance(each, AssistantMessage)), default=0)
        return [key for key, _ in files_of(messages[start:]) if key in files]

    def omit_files(self, fault: Fault) -> bool:
        files = dict(files_of(self._draft.request.messages))
        kinds = {type(file) for file in files.values()}
        kind: type[File] | None = None
        if Image in kinds and fault.says(_ABOUT_IMAGES):
            kind = Image
        elif Document in kinds and fault.says(_ABOUT_PDFS):
            kind = Document
        files = {key: file for key, file in self._files().items() if kind in (None, type(file))}
        if files and self._fit_limit_on_files(fault, files, kind):
            return True
        topic = kind.__name__ if kind else "file"
        if topic not in self._guesses:
            self._guesses[topic] = self._guess(self._draft.concessions.files, files, is_named=kind is not None)
        guess = next(self._guesses[topic], None)
        return guess is not None and self._draft.make("omitted", "a file is replaced by a note", files=guess)

    def _fit_limit_on_files(self, fault: Fault, files: Mapping[FileId, File], kind: type[File] | None) -> bool:
        """Concede to a refusal that is about all the files of a kind, and not about one of them."""
        if fault.says(_TEXT_ONLY):
            return self._draft.make("files", "files are sent as notes or text", takes_images=False, takes_pdf=False)
        if kind and fault.says(_LACKS_THE_KIND) and not fault.says(_ABOUT_ONE_FILE):
            if kind is Image:
                return self._draft.make("images", "images are replaced by a note", takes_images=False)
            return self._draft.make("pdfs", "only the text of a PDF is sent", takes_pdf=False)
        if kind and fault.says(_TOO_MANY):
            allowed = max((number for number in fault.numbers if number < len(files)), default=None)
            return self._omit_oldest(files, keep=allowed)
        is_too_large = fault.says(_TOO_LARGE) and not fault.says(_TOO_SMALL)
        return kind is Image and is_too_large and self._shrink_images(fault)

    def send_fewer_bytes(self, fault: Fault) -> bool:
        """Omit earlier files first. The newest are what the model is to look at now, so they are scaled if possible."""
        files = self._files()
        newest = self._newest(files)
        if len(newest) < len(files):
            return self._omit(frozenset(list(files)[: len(files) - max(len(files) // 2, len(newest))]))
        has_images = any(isinstance(file, Image) for file in files.values())
        return (has_images and self._shrink_images(fault)) or self._omit_oldest(files, keep=None)

    def _guess(
        self, omitted: frozenset[FileId], files: Mapping[FileId, File], *, is_named: bool
    ) -> Iterator[frozenset[FileId]]:
        """Yield sets of files to omit, the smallest first, since a refusal seldom says which file it means."""
        broken = [key for key, file in files.items() if isinstance(file, Image) and not media.is_readable(file)]
        newest = self._newest(files)
        singles = [[key] for key in list(files)[::-1][:_MAX_SINGLE_GUESSES]] if is_named else []
        older = [key for key in files if key not in newest] if is_named else []
        guesses = (frozenset(keys) for keys in (broken, *singles, newest, older, files) if keys)
        return (omitted | guess for guess in dict.fromkeys(guesses))

    def _shrink_images(self, fault: Fault) -> bool:
        side = self._draft.concessions.image_side or quirks.image_limits(self._draft.target).side
        stated = [number for number in fault.numbers if _MIN_SIDE <= number < side]
        side = max(stated, default=side // 2)
        return side >= _MIN_SIDE and self._draft.make("side", f"images are scaled to {side} pixels", image_side=side)

    def _omit_oldest(self, files: Mapping[FileId, File], keep: int | None) -> bool:
        """Omit more of the oldest files than is needed, so that the next steps fit too and find their cache."""
        keep = len(files) // 2 if keep is None else min(keep, max((keep + 1) // 2, len(self._newest(files))))
        return self._omit(frozenset(list(files)[: len(files) - keep]))

    def _omit(self, files: frozenset[FileId]) -> bool:
        return self._draft.make("omitted", "files are replaced by notes", files=self._draft.concessions.files | files)
