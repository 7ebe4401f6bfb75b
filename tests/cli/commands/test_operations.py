from backstay import Budget, Caller, Runtime
from tests.operations.desk import SECRET, desk


def test_an_operator_looks_at_a_store_and_acts_on_it(cli, store):
    with Runtime(store, agents=[desk]) as rt:
        stopped = rt.run(desk, "stock 7", budget=Budget(steps=1))
        waiting = rt.run(desk, "refund 7", caller=Caller("ann", tenant="acme"))

    def typed(line):
        return cli(*line.split(), "--store", store)

    assert "0 queued, 0 running, 1 waiting" in typed("status").out and typed("status --json").json["approvals"] == 1
    shown = typed(f"tracebacks {stopped.id}").out
    assert "_query_warehouse" in shown and SECRET not in shown
    assert [each["id"] for each in typed("runs --reason steps --since 1d --json").json] == [stopped.id]
    assert typed("runs --until 2020-01-31 --json").json == [] and "90m" in typed("runs --since soon").err

    assert typed("bulk resume --reason steps --dry-run").out.split() == [stopped.id]
    assert "--yes" in typed("bulk resume --reason steps").err and "Say which" in typed("bulk cancel --yes").err
    assert typed("bulk resume --reason steps --max-steps 5 --yes --json").json["runs"] == [stopped.id]
    assert [(each["agent"], each["depth"]) for each in typed("status --json").json["queues"]] == [("desk", 1)]
    assert typed("bulk cancel --caller ann --tenant acme --yes").out.split() == [waiting.id]

    assert "--tenant" in typed("erase ann --yes").err and "--yes" in typed("erase ann --tenant acme").err
    assert typed("erase ann --tenant acme --yes --json").json["removed"]["threads"] == 1
    assert [each["id"] for each in typed("runs --json").json] == [stopped.id]
