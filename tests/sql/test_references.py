"""The model cannot make a row refer to another caller's."""

import pytest

from backstay.sql import Database, Table
from tests.sql.conftest import every_kind
from tests.sql.world import insert, update

TABLES = """
    CREATE TABLE accounts (id integer PRIMARY KEY, owner text, code text UNIQUE, above integer REFERENCES accounts(id));
    CREATE TABLE cards (id integer PRIMARY KEY, owner text, note text, account integer REFERENCES accounts(id),
        code text REFERENCES accounts(code));
    INSERT INTO accounts VALUES (1, 'ann', 'a', NULL), (2, 'bob', 'b', NULL);
    INSERT INTO cards VALUES (1, 'ann', '', 1, NULL), (2, 'ann', '', 2, NULL)"""
ANN = {"owner": "ann"}


def attempt(world, action, cards=ANN):
    """Return what the model is told, and whether anything changed."""
    before = world.dump("accounts", "cards")
    tables = [Table("accounts", write=True, where=ANN), Table("cards", write=True, where=cards)]
    told = world.say(Database(world.engine, tables), action)
    return told, world.dump("accounts", "cards") != before


@every_kind
@pytest.mark.parametrize(
    ("action", "own", "other", "missing"),
    [
        (lambda to: insert("cards", id=3, account=to), 1, 2, 9),
        (lambda to: update("cards", {"id": 1}, code=to), "a", "b", "z"),
        (lambda to: update("accounts", {"id": 1}, above=to), 1, 2, 9),
    ],
)
def test_another_callers_row_is_answered_as_one_that_does_not_exist(empty, action, own, other, missing):
    empty.sql(TABLES)
    told, has_changed = attempt(empty, action(other))
    assert not has_changed and "does not exist" in str(told)
    assert attempt(empty, action(missing)) == (told, False)
    assert attempt(empty, action(own))[1]


def test_a_reference_that_is_unchanged_null_or_allowed_by_the_filter_is_written(empty):
    empty.sql(TABLES)
    assert attempt(empty, update("cards", {"id": 2}, account=2, note="shared"))[1]
    assert attempt(empty, update("cards", {"id": 2}, account=None))[1]
    assert attempt(empty, insert("cards", id=3, account=2), cards={**ANN, "account": [1, 2]})[1]
