"""A real database and a real runtime, and short ways to have an agent work on the first."""

import json

import sqlalchemy as sa

from backstay import Agent
from backstay.testing import ScriptedModel, call

SHOP = """
CREATE TABLE orders (id SERIAL PRIMARY KEY, tenant text, status text NOT NULL DEFAULT 'new', note text,
    card text DEFAULT 'SECRET-0', total integer CHECK (total >= 0), code text UNIQUE);
CREATE TABLE items (order_id integer REFERENCES orders ON DELETE CASCADE, line integer, sku text,
    PRIMARY KEY (order_id, line));
CREATE TABLE memos (id SERIAL PRIMARY KEY, order_id integer REFERENCES orders ON DELETE SET NULL, body text);
INSERT INTO orders (tenant, note, card, total, code) VALUES ('acme', 'a', 'SECRET-1', 10, 'A'),
    ('acme', NULL, 'SECRET-2', 20, 'B'), ('globex', '100%', 'SECRET-3', 30, 'C'), (NULL, 'd', 'SECRET-4', 40, 'D');
INSERT INTO items VALUES (1, 1, 'pen'), (1, 2, 'ink'), (3, 1, 'pad');
INSERT INTO memos (order_id, body) VALUES (1, 'call back')
"""


def engine_for(url, *, foreign_keys=True, **options):
    if url.startswith("sqlite"):  # its usual 5 s of patience is too little for a busy machine
        options["connect_args"] = {"timeout": 60, **options.get("connect_args", {})}
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), **options)
    if url.startswith("sqlite"):

        @sa.event.listens_for(engine, "connect")
        def prepare(connection, _):
            connection.execute(f"PRAGMA foreign_keys = {foreign_keys}")
            connection.execute("PRAGMA synchronous = OFF")

    return engine


def cells(**values):
    return [{"column": name, "value": value} for name, value in values.items()]


def query(table, **arguments):
    return call("db_query", table=table, **arguments)


def insert(table, **values):
    return call("db_insert", table=table, rows=[cells(**values)])


def update(table, where, at_most=1, **values):
    return call("db_update", table=table, where=cells(**where), set=cells(**values), at_most=at_most)


def delete(table, at_most=1, **where):
    return call("db_delete", table=table, where=cells(**where), at_most=at_most)


class World:
    def __init__(self, url, rt=None, **options):
        self.url, self.rt, self.engine = url, rt, engine_for(url, **options)
        self.postgres = url.startswith("postgres")
        self.agents = 0

    def sql(self, script):
        """Someone else's work. SERIAL is spelled as each database needs."""
        script = script if self.postgres else script.replace("SERIAL", "INTEGER")
        with self.engine.begin() as connection:
            cursor = connection.connection.cursor()
            for statement in [script] if self.postgres or "TRIGGER" in script else script.split(";"):
                cursor.execute(statement)
            return [tuple(row) for row in cursor.fetchall()] if cursor.description else None

    def dump(self, *tables):
        """Exact: PostgreSQL's own text for each row, or the reprs of SQLite's values."""
        what = "t::text" if self.postgres else "*"
        tables = tables or ("orders", "items", "memos")
        return {name: sorted(map(repr, self.sql(f"SELECT {what} FROM {name} t"))) for name in tables}

    def run(self, tools, *calls, **request):
        self.agents += 1
        agent = Agent(f"clerk{self.agents}", model=ScriptedModel([*calls, "Done."]), tools=[tools])
        return self.rt.run(agent, "Go", **request)

    def results(self, run):
        return [message.text for message in self.rt.messages(run.thread) if message.role == "tool"]

    def say(self, tools, *calls, **request):
        return self.results(self.run(tools, *calls, **request))

    def rows(self, tools, table, caller=None, **arguments):
        return json.loads(self.say(tools, query(table, **arguments), caller=caller)[0])["rows"]
