"""Keeps each caller's secrets beside the threads, encrypted with a key that is not in the store."""

import asyncio
import base64
import hashlib
import os
import secrets
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from backstay.core.caller import Caller
from backstay.core.errors import DefinitionError
from backstay.core.log import log
from backstay.core.messages import Value
from backstay.engine.extensions import ErasedCaller
from backstay.journal import clock, location
from backstay.journal.records import Records
from backstay.journal.store import Connection, Store

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

KEY_VARIABLE = "BACKSTAY_CREDENTIALS_KEY"
MIN_KEY = 32
# A caller keeps at most this many values that expire, such as unfinished sign-ins.
MAX_TEMPORARY = 100


class SealedSecret(Value, frozen=True):
    """A secret as it is stored."""

    ciphertext: bytes
    expires: float | None = None


def _lock_name(tenant: str, id: str) -> str:
    return f"credentials\n{tenant}"


_SECRETS = Records("credential", SealedSecret, lock=_lock_name)
# Drops expired values, and a caller's oldest temporary ones.
_DROP = """DELETE FROM records WHERE kind = 'credential' AND (due <= ? OR key IN (
           SELECT key FROM records WHERE kind = 'credential' AND tenant = ? AND parent = ? AND due IS NOT NULL
           ORDER BY key DESC LIMIT 1000 OFFSET ?))"""


class Vault:
    """Named secrets. Each belongs to one caller, and no name reaches another caller's."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, caller: Caller, name: str) -> str | None:
        """Return a secret, or None if there is none, it has expired, or it was encrypted with another key."""
        found = await self._store.read(lambda db: _SECRETS.get(db, caller.tenant or "", _id(caller, name)))
        return _opened(found, await asyncio.to_thread(_cipher)) if found else None

    async def swap(
        self, caller: Caller, name: str, *, expected: str | None, value: str | None, seconds: float | None = None
    ) -> bool:
        """Replace a secret if it is still as `expected`, and return whether it was. None stands for no secret."""
        cipher = await asyncio.to_thread(_cipher)
        tenant, id = caller.tenant or "", _id(caller, name)

        def write(db: Connection) -> bool:
            found = _SECRETS.get(db, tenant, id)
            if (_opened(found, cipher) if found else None) != expected:
                return False
            if value is None:
                _SECRETS.remove(db, tenant, id)
                return True
            expires = None if seconds is None else clock.now() + seconds
            sealed = SealedSecret(cipher.encrypt(value.encode()), expires)
            _SECRETS.put(db, tenant, id, sealed, parent=caller.id, due=expires)
            db.execute(_DROP, (clock.now(), tenant, caller.id, MAX_TEMPORARY))
            return True

        return await self._store.write(write, locks=[_lock_name(tenant, id)])


def erase_credentials(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    """Remove a person's secrets."""
    count = _SECRETS.remove_under(db, erased.tenant, erased.caller.id)
    return {"credentials": count} if count else {}


def _id(caller: Caller, name: str) -> str:
    return hashlib.sha256(f"{caller.id}\n{name}".encode()).hexdigest()


def _opened(sealed: SealedSecret, cipher: "Fernet") -> str | None:
    from cryptography.fernet import InvalidToken

    if sealed.expires is not None and sealed.expires <= clock.now():
        return None
    try:
        return cipher.decrypt(sealed.ciphertext).decode()
    except InvalidToken:
        log.warning("A stored credential was encrypted with another key. Give every process one %s.", KEY_VARIABLE)
        return None


def _cipher() -> "Fernet":
    from cryptography.fernet import Fernet

    path = location.data_folder() / "credentials.key"
    given = os.environ.get(KEY_VARIABLE, "").strip()
    key = given.encode() if given else _own_key(path)
    if len(key) < MIN_KEY:
        source = KEY_VARIABLE if given else path
        raise DefinitionError(f"{source} must hold at least {MIN_KEY} random characters. Use `openssl rand -hex 32`.")
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(key).digest()))


def _own_key(path: Path) -> bytes:
    """Return this user's key, which is made on first use. Of processes that make one at once, the first wins."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)  # Only its owner can read it.
        try:
            with open(descriptor, "w", encoding="ascii") as file:
                file.write(secrets.token_hex(32))
                file.flush()
                os.fsync(descriptor)
            os.link(draft, path)
        except FileExistsError:
            pass
        finally:
            os.unlink(draft)
    return path.read_bytes().strip()
