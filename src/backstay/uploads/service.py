"""Files that a client sends ahead of a run. The run takes a copy, so an upload need only last a while."""

from collections.abc import Sequence

from backstay.core.errors import InvalidInput, NotFound
from backstay.core.messages import Document, Image, Value
from backstay.core.names import new_id
from backstay.engine import inputs
from backstay.engine.access import full_id
from backstay.engine.extensions import ErasedCaller
from backstay.engine.service import Service, access
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.journal import clock
from backstay.journal.records import Records
from backstay.journal.store import Connection

LIFETIME = 86400


class Upload(Value, frozen=True):
    """An upload as it is stored."""

    caller: str
    part: Image | Document


def _lock_name(tenant: str, id: str) -> str:
    return f"uploads\n{tenant}"


_UPLOADS = Records("upload", Upload, lock=_lock_name)
# Drops expired uploads and a caller's oldest. It goes by key, so that no upload is read only to be dropped.
_DROP = """DELETE FROM records WHERE kind = 'upload' AND (due <= ? OR (tenant = ? AND parent = ? AND key NOT IN (
           SELECT key FROM records WHERE kind = 'upload' AND tenant = ? AND parent = ? ORDER BY key DESC LIMIT ?)))"""


class AsyncUploadService(Service):
    """Each caller has their own uploads, of which the latest 50 are kept."""

    @access("member", "upload files")
    async def add(self, name: str, data: bytes) -> tuple[str, Image | Document]:
        """Keep a document or a picture for a day. Return its id, and the attachment that it was read as."""
        (part,) = await inputs.attached([(name, data)])
        tenant, caller = self._tenant_and_caller()
        id = new_id("upload")

        def write(db: Connection) -> None:
            _UPLOADS.put(db, tenant, id, Upload(caller, part), parent=caller, due=clock.now() + LIFETIME)
            db.execute(_DROP, (clock.now(), tenant, caller, tenant, caller, inputs.MAX_ATTACHMENTS))

        await self._write(write, locks=[_lock_name(tenant, id)])
        return id, part

    @access("viewer")
    async def get(self, ids: Sequence[str]) -> list[Image | Document]:
        """Return the caller's uploads with these ids, to give to a run as `attachments`."""
        tenant, caller = self._tenant_and_caller()

        def read(db: Connection) -> list[Image | Document]:
            parts, size = [], 0
            for id in ids:
                if (found := _UPLOADS.get(db, tenant, full_id(id, None))) is None or found.caller != caller:
                    raise NotFound(f"There is no upload {id!r:.80}. Uploads are kept for a day: send the file again.")
                parts.append(part := found.part)
                size += len(part.data) if isinstance(part, Image) else len(part.pdf or part.text)
                if size > inputs.MAX_ATTACHED_BYTES:
                    raise InvalidInput("The uploads are over 64 MiB together. Send fewer with one prompt.")
            return parts

        return await self._read(read) if ids else []

    def _tenant_and_caller(self) -> tuple[str, str]:
        return (self._viewer.tenant or "", self._viewer.id) if self._viewer else ("", "")


class UploadService(BlockingService):
    """`AsyncUploadService` without `await`."""

    add = blocking(AsyncUploadService.add)
    get = blocking(AsyncUploadService.get)


def erase_uploads(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    """Remove a person's uploads."""
    return {"uploads": _UPLOADS.remove_under(db, erased.tenant, erased.caller.id)}
