"""A store's URL, taken apart: what libpq gets, what may be shown, and Backstay's own settings."""

import hashlib
import re
import socket
from pathlib import Path
from urllib.parse import unquote

import psycopg

from backstay.core.errors import DefinitionError
from backstay.journal import location

_OWN_SETTINGS = ("schema", "failure_timeout", "files", "machine")


class PostgresAddress:
    """A parsed store URL. `url` and `parts` are for libpq and may hold a password, and `name` may be shown."""

    def __init__(self, url: str) -> None:
        base, _, query = re.sub(r"^[\w+]+://", "postgresql://", url.strip()).partition("?")
        pairs = [pair.partition("=") for pair in query.split("&") if pair]
        own = {key: unquote(value) for key, _, value in pairs if key in _OWN_SETTINGS}
        self.url = f"{base}?{'&'.join(''.join(pair) for pair in pairs if pair[0] not in _OWN_SETTINGS)}".rstrip("?")
        try:
            self.parts = {key: str(value) for key, value in psycopg.conninfo.conninfo_to_dict(self.url).items()}
        except (psycopg.Error, ValueError):  # Its message may quote the password.
            self.parts = {"port": "unreadable"}
        host, port, database = (self.parts.get(key, "") for key in ("host", "port", "dbname"))
        if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
            raise DefinitionError(
                "The store's URL cannot be read. Write it as postgresql://user:password@host:5432/database, with "
                f"%-escapes for any of @/?#% in the password. Its settings are libpq's, and {', '.join(_OWN_SETTINGS)}."
            )
        self.name = location.shown(url)
        self.schema = own.get("schema", "backstay")
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,49}", self.schema):
            raise DefinitionError("A store's schema is at most 50 small letters, digits and _, as in schema=backstay.")
        timeout = own.get("failure_timeout", "10")
        if not re.fullmatch(r"\d+(\.\d+)?", timeout) or not 1 <= float(timeout) <= 3600:
            raise DefinitionError("failure_timeout is a number of seconds from 1 to 3600, as in failure_timeout=10.")
        self.failure_timeout = float(timeout)
        self.machine = own.get("machine") or socket.gethostname()
        digest = hashlib.sha256(repr((host, port or "5432", database, self.schema)).encode()).hexdigest()[:12]
        default_files = location.data_folder() / "stores" / f"{self.schema}-{digest}-files"
        self.files = Path(own.get("files") or default_files).expanduser().resolve()
        # Advisory locks are named by a number, which is shared by the whole database.
        self.lock = int(hashlib.sha256(f"backstay {self.schema}".encode()).hexdigest()[:15], 16)
        # All other locks are named by two numbers. These are the first, for each kind.
        self.opening_locks, self.named_locks, self.account_locks = ((self.lock >> 32) * 4 + n for n in range(3))
