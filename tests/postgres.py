"""A real, throw-away PostgreSQL server that listens only on a socket in its own temporary folder.

Import its fixtures into a conftest, or use `server()` outside pytest.
"""

import contextlib
import glob
import importlib.util
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.components import missing
from tests.waiting import until

SETTINGS = ("listen_addresses=", "max_connections=200", "shared_buffers=16MB", "dynamic_shared_memory_type=mmap")
STORES = ["sqlite", pytest.param("postgres", marks=pytest.mark.long)]
_SHARED = pytest.StashKey()


def programs():
    packaged = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), key=lambda path: float(Path(path).parts[-3]))
    initdb = packaged[-1] if packaged else shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else missing("PostgreSQL's initdb is not installed")


class Server:
    def __init__(self, folder, command, account):
        self.folder, self._command, self.account = folder, command, account
        self._spare = None

    def start(self):
        import psycopg

        log, deadline = Path(self.folder, "log"), time.monotonic() + 60
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self._command, stdout=output, stderr=output, cwd=self.folder, **self.account
            )
        while True:
            with contextlib.suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)

    def stop(self):
        """As in a crash: the next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def cut(self):
        others = "backend_type = 'client backend' AND pid != pg_backend_pid()"
        self.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")

    @contextlib.contextmanager
    def store(self):
        """The URL of a store in a new schema."""
        name = f"test_{secrets.token_hex(6)}"
        try:
            yield f"{self.url()}&schema={name}"
        finally:
            self.execute(f"DROP SCHEMA IF EXISTS {name} CASCADE")

    @contextlib.contextmanager
    def used_store(self):
        """The URL of an empty store. Making its tables and the queue's costs more than most tests, so they are kept."""
        name, self._spare = self._spare or f"test_{secrets.token_hex(6)}", None
        yield f"{self.url()}&schema={name}"
        tables = self.execute(
            f"""SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname = '{name}'
                AND tablename NOT IN ('backstay_format', 'backstay_queue')"""
        )
        if tables and not self.execute(f"SELECT 1 FROM {name}.owners WHERE NOT resigned"):  # or one could come back
            self.execute(";".join(f"DELETE FROM {table}" for (table,) in tables))
            self._spare = name

    def url(self, database="postgres", user="postgres"):
        """Both libpq and SQLAlchemy read it."""
        return f"postgresql://{user}@/{database}?host={self.folder}"

    def execute(self, sql):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    @contextlib.contextmanager
    def database(self):
        name = f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name}")
        try:
            yield self.url(name)
        finally:
            self.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextlib.contextmanager
def server(*, durable=False, binaries=None, address=None):
    """With an `address` in a private network, it also listens there."""
    if not importlib.util.find_spec("psycopg"):
        missing("psycopg is not installed")
    binaries, account = binaries or programs(), {}
    with tempfile.TemporaryDirectory(prefix="pg-", dir="/tmp") as folder:  # a socket's path must be short
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        data = f"{folder}/data"
        initdb = [binaries / "initdb", "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, cwd=folder, **account)
        command = [binaries / "postgres", "-D", data, "-k", folder, *(f"--{setting}" for setting in SETTINGS)]
        if address:
            command.append(f"--listen_addresses={address}")
            with Path(data, "pg_hba.conf").open("a") as rules:
                rules.write(f"host all all {address}/24 trust\n")
        started = Server(folder, command if durable else [*command, "--fsync=off"], account)
        try:
            started.start()
            yield started
        finally:
            started.stop()


@contextlib.contextmanager
def pooler(behind, *, size=10):
    """PgBouncer in transaction mode. It gives the folder of its socket, to put in a URL in place of the server's."""
    import psycopg

    program = shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin") or missing("pgbouncer is not installed")
    with tempfile.TemporaryDirectory(prefix="pool-", dir="/tmp") as folder:
        if behind.account:
            os.chown(folder, behind.account["user"], behind.account["group"])
        Path(folder, "users").write_text('"postgres" ""')
        Path(folder, "ini").write_text(
            f"[databases]\n* = host={behind.folder}\n[pgbouncer]\npool_mode = transaction\nauth_type = trust\n"
            f"auth_file = {folder}/users\nunix_socket_dir = {folder}\nlisten_port = 5432\ndefault_pool_size = {size}\n"
            f"server_round_robin = 1\nserver_login_retry = 0.1\nlogfile = {folder}/log\n"
        )

        def answers():
            assert process.poll() is None, Path(folder, "log").read_text()
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(host=folder, user="postgres"):
                return True

        with subprocess.Popen([program, "-q", f"{folder}/ini"], cwd=folder, **behind.account) as process:
            try:
                until(answers)
                yield folder
            finally:
                process.kill()


@pytest.fixture(scope="session")
def postgres_server(pytestconfig):
    """Each file that imports a fixture gets one of its own, so the server is kept apart from it."""
    if _SHARED not in pytestconfig.stash:
        stack = contextlib.ExitStack()
        pytestconfig.add_cleanup(stack.close)
        pytestconfig.stash[_SHARED] = stack.enter_context(server())
    return pytestconfig.stash[_SHARED]


@pytest.fixture
def postgres(postgres_server):
    """The URL of a new, empty database."""
    with postgres_server.database() as url:
        yield url


@pytest.fixture
def postgres_store(postgres_server):
    with postgres_server.store() as url:
        yield url


@pytest.fixture
def ordinary_store(postgres_server):
    """As a hosted database is: its user is no superuser, and it sorts text as a language does."""
    name = f"test_{secrets.token_hex(6)}"
    has_icu = int(postgres_server.execute("SHOW server_version_num")[0][0]) >= 150000
    postgres_server.execute(f"CREATE ROLE {name} LOGIN")
    locale = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US-u-ka-shifted'" if has_icu else ""
    postgres_server.execute(f"CREATE DATABASE {name} OWNER {name} {locale}")
    yield postgres_server.url(name, name)
    postgres_server.execute(f"DROP DATABASE {name} WITH (FORCE)")


sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def _used_store(request):
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(request.getfixturevalue("postgres_server").used_store())
        request.addfinalizer(stack.pop_all().close)
    return url


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    """Import it, with `postgres_server`, to run the tests of a folder on both kinds of store."""
    return tmp_path / "agents.db" if request.param == "sqlite" else _used_store(request)


@pytest.fixture(name="store")
def chosen_store(request, tmp_path):
    """SQLite, or with BACKSTAY_TEST_STORE=postgres the other kind, for the tests that do not need SQLite itself."""
    if os.environ.get("BACKSTAY_TEST_STORE") != "postgres" or getattr(request, "param", None) == "sqlite":
        return tmp_path / "agents.db"
    if "clock" in request.fixturenames:
        pytest.skip("It sets this machine's clock, which a PostgreSQL store does not go by.")
    return _used_store(request)
