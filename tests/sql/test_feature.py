"""What SQL registers with undo about changes to rows."""

from backstay.sql import Database, Table
from tests.sql.world import delete


def test_the_diff_of_a_run_leaves_out_hidden_columns(shop):
    shop.sql("CREATE TABLE logins (id INTEGER PRIMARY KEY, name TEXT, pin TEXT)")
    shop.sql("INSERT INTO logins VALUES (1, 'guest', '4711')")
    database = Database(shop.engine, [Table("logins", hide=["pin"], allow=["delete"])])
    run = shop.run(database, delete("logins", id=1))
    (item,) = shop.rt.diff(run.id)
    assert item.diff == '--- logins/1\n+++ /dev/null\n-id: 1\n-name: "guest"\n'
