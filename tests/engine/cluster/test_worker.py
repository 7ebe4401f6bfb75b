"""`backstay worker`, as a real process."""

import pytest
from typer.testing import CliRunner

from backstay import Runtime
from backstay.cli.program import program
from tests.durability.workers import World
from tests.engine.cluster import app
from tests.postgres import store  # noqa: F401
from tests.waiting import until


@pytest.mark.long
def test_sigterm_lets_a_running_tool_finish_and_hands_the_rest_over(store, crew, world, provider):  # noqa: F811
    agent = app.clerk(provider.url)
    (worker,) = crew.start([store], "--concurrency", "1")
    (trap := app.trap(world, worker.pid)).touch()
    with Runtime(store, drive="none") as front:
        runs = [front.start(agent, f"{name} charge mail") for name in "ab"]
        until(lambda: world.count("trapped"))
        worker.terminate()
        until(lambda: b"Stopping" in worker.log.read_bytes())
        trap.unlink()
        assert worker.wait(60) == 0
        assert [front.get(run).status for run in runs] == ["queued"] * 2
    assert world.lines("did") == [["did", "a/charge", str(worker.pid)]]
    with Runtime(store, agents=[agent], resources={World: lambda run: world}) as rt:
        assert [(run.output, run.interrupted) for run in map(rt.wait, runs)] == [(f"Finished {n}.", ()) for n in "ab"]
    assert sorted(words[1] for words in world.lines("did")) == ["a/charge", "a/mail", "b/charge", "b/mail"]


def test_a_second_signal_cuts_the_tool_off(tmp_path, crew, world, provider):
    (worker,) = crew.start([tmp_path / "agents.db"], "--grace", "600")
    app.trap(world, worker.pid).touch()
    with Runtime(tmp_path / "agents.db", drive="none") as front:
        front.start(app.clerk(provider.url), "a charge")
    until(lambda: world.count("trapped"))
    worker.terminate()
    until(lambda: b"Stopping" in worker.log.read_bytes())
    worker.terminate()
    assert (worker.wait(60), world.lines("did")) == (0, [])


@pytest.mark.parametrize(
    ("flags", "advice"), [([], "--app"), (["--concurrency", "0"], "above zero"), (["--grace", "nan"], "--grace")]
)
def test_misuse_is_refused_with_the_remedy(flags, advice):
    result = CliRunner().invoke(program(), ["worker", *flags])
    assert (result.exit_code, advice in result.stderr) == (2, True)
