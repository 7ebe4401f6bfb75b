"""Packs and unpacks the fixtures. Each holds a store and, in `seen.json`, what the code that made it read from it.

`python -m tests.journal.archives FORMAT COMMAND` adds `postgres.zip`. COMMAND is the `backstay` of that format's code.
"""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

from backstay import Runtime
from tests import postgres

HERE = Path(__file__).parent
STORE_FILES = ("agents.db", "agents.db-files/contents.db")


def pack(number, folder, **more):
    """Write a format's fixture from the store in `folder`. `more` is what else its test must know."""
    store = folder / "agents.db"
    with Runtime(store, drive="none") as rt:
        seen = {
            "exports": {each.id: rt.export(each.id, exact=True) for each in rt.threads()},
            "usd": rt.usage().usd,
            "runs": {run.id: run.status for run in rt.runs()},
        }
    with closing(sqlite3.connect(store)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (number,)
    files = {name: (folder / name).read_bytes() for name in STORE_FILES if (folder / name).exists()}
    write(number, "store.zip", files | {"seen.json": json.dumps(seen | more).encode()}, folder)


def write(number, name, files, folder):
    """Write an archive. Nothing in it may name the folder that it was made in, or the checkout."""
    assert not any(bytes(path) in data for path in (folder, HERE.parent.parent) for data in files.values())
    with zipfile.ZipFile(HERE / f"format{number}" / name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, data in files.items():
            archive.writestr(member, data)


def unpacked(number, folder):
    """Return the path of a fresh copy of a format's store."""
    with zipfile.ZipFile(HERE / f"format{number}" / "store.zip") as archive:
        archive.extractall(folder)
    return folder / "agents.db"


def pack_postgres(number, command, folder):
    """Have an older Backstay move its fixture to PostgreSQL, and keep a dump of the tables that it made."""
    with postgres.server() as server, server.database() as url:
        subprocess.run(
            [command, "migrate", f"{url}&files={folder}/files", "--store", unpacked(number, folder)], check=True
        )
        server_only = [f"--exclude-table-data=backstay.{table}" for table in ("owners", "commits")]
        dump = [postgres.programs() / "pg_dump", "--inserts", "--no-owner", "--schema=backstay", *server_only, url]
        script = re.sub(rb"(?m)^(--|\\).*\n", b"", subprocess.check_output(dump))  # Comments, and commands for psql.
    write(number, "postgres.zip", {"store.sql": script}, folder)


def restored(number, url, folder):
    """Fill an empty database with a format's tables, and return the store's URL. `folder` is its unpacked fixture."""
    import psycopg

    with zipfile.ZipFile(HERE / f"format{number}" / "postgres.zip") as archive, psycopg.connect(url) as connection:
        connection.execute(archive.read("store.sql"))
    return f"{url}&files={folder}/agents.db-files"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        pack_postgres(int(sys.argv[1]), sys.argv[2], Path(made))
