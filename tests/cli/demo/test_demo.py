from tests.cli.conftest import call, process


def test_the_demo_kills_a_worker_and_pays_once_with_no_key(project):
    before = set(project.iterdir())
    with process("demo") as child:
        out, err = child.communicate()
    assert child.returncode == 0 and "exactly once" in out, err
    assert "scripted" in err and "approve" in err and "kill -9" in err and err.count("order 7: 4200 cents") == 1
    assert err.endswith("now holds:\n  prices.txt: teapot 42, cup 8, tray 19\n") and "kept the person's" in out
    assert set(project.iterdir()) == before


def test_the_demo_copes_with_a_model_that_errs_and_asks_twice(cli, model):
    model.script = [call("refund", order_id=8, cents=1), *[call("refund", order_id=7, cents=4200)] * 2, "Done."]
    done = cli("demo", "--json", *model.options)
    assert (done.code, done.json["killed"], len(done.json["payments"])) == (0, True, 1)
    assert "denies" in done.err


def test_the_demo_fails_if_the_model_never_refunds(cli, model):
    done = cli("demo", *model.options)
    assert done.code == 1 and "never made the refund" in done.out
