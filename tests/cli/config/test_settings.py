import json
import re
from pathlib import Path

import pytest

from backstay.cli.config import schema
from backstay.cli.config.files import user_file
from tests.cli.conftest import call, ended, lines
from tests.components import ROOT
from tests.sandbox.conftest import IMAGE, _docker_socket, _podman, docker_cli, engine, ordinary, podman_cli  # noqa: F401

FILE = Path("backstay.toml")
PLAIN = 'model = "openai-chat:test"\n'


def write_own(text):
    user_file().parent.mkdir(parents=True)
    user_file().write_text(text)


def test_the_example_in_the_docs_works(cli, model, monkeypatch):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/reference/terminal-agent.md").read_text(), re.S)[1]
    write_own(example.replace("http://localhost:8080/v1", model.url))
    monkeypatch.setenv("OWN_SERVER_KEY", "own-key")
    assert cli("run", "hi", "--agent", "reviewer").code == 0
    (request,) = model.requests
    assert [each["function"]["name"] for each in request["tools"]] == ["ls", "read_file", "glob", "grep"]
    assert "British English.\n\nReview the change" in model.said("system")[0] and model.keys == ["Bearer own-key"]
    model.script = [call("write_file", path="migrations/1.sql", content="x"), "Done."]
    waiting = cli("run", "hi", "--model", "own")
    assert "second look" in cli("approvals").out
    assert cli("approve", waiting.id("approval")).code == 0 and model.keys[-1] == "Bearer own-key"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1"])
def test_a_file_reads_as_people_save_it(cli, model, encoding):
    text = 'Model =\xa0"openai-chat:test"\r\ninstructions = "Café"\r\napproval = "Read Only"\r\nBudget.tool-calls=3'
    FILE.write_bytes(text.encode(encoding))
    assert cli("run", "hi").code == 0
    assert model.said("system")[0].endswith("Café") and "write_file" not in str(model.requests[0]["tools"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle = 'x'", "modle is no setting. Did you mean 'model'?"),
        ("[sandbox]\nnetwrok = true", "sandbox.netwrok is no setting. Did you mean 'network'?"),
        ("network = true", "It belongs in [sandbox]"),
        ("[budget]\nmodel = 'x'", "It belongs in the top of the file"),
        ("[sandbox]\nnetwork = 'no'", "sandbox.network must be true or false"),
        ("[Budget]\nTool-Calls = 1.5", "Budget.Tool-Calls must be a whole number, not 1.5."),
        ("[budget]\nusd = true", "budget.usd must be a number, not True."),
        ("budget = 3", "budget must be a table, not 3."),
        ("model = 3", "model must be text in quotes, not 3."),
        ("model = 'a'\nModel = 'b'", "Model is given twice."),
        ("[budget]\nzzz = 1", "The settings here are usd, tokens, steps, tool_calls, seconds."),
        ("[limits]\nper = 'colour'", "limits.per must be one of"),
        ("[budget]\nusd = -1", "budget: Budget(usd=) must be"),
        ("approval = 'write'", "Did you mean 'writes'?"),
        ("[models.a]\nname = 'openai:x'\napi_key = 'k'", "api_key_env"),
        ("[models.a]\nname = 'opnai:x'", "models.a: 'opnai:x' is not a model"),
        ("[models.a]\ntimeout = 3", "models.a: it needs a name"),
        ("[agents.a]\ntools = ['ls', 'grpe']", "agents.a.tools[2] must be one of"),
        ("[[rules]]\nverdict = 'deny'\ntool = 'exectue'", "rules[1]: there is no tool 'exectue'. Did you mean"),
        ("[[rules]]\ntool = 'ls'", "rules[1]: it needs a verdict"),
        ("[[limits]]\nwindow = 'day'", "limits[1]: "),
        ("model = “x”", "plain quotes"),
        ("```toml\n```", "Remove the lines"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 300_000, "at most 256 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_names_the_file_and_the_key(cli, model, text, message):
    FILE.write_text(text)
    done = cli("run", "hi", *model.options)
    assert (done.code, model.requests) == (2, []) and message in done.err and "backstay.toml" in done.err


def test_settings_are_read_as_written_so_that_recorded_trust_keeps_its_hash():
    FILE.write_text("[undo]\nkeep_days = 5\n[learning]\n[models.a]\nprice = {input = 1, output = 2.0}\n")
    expected = '{"learning": {}, "models": {"a": {"price": {"input": 1, "output": 2.0}}}, "undo": {"keep_days": 5}}'
    assert json.dumps(schema.read(FILE), sort_keys=True) == expected


def test_a_project_cannot_redirect_a_key_until_it_is_trusted(cli, model, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "other-key")
    profile = f'model = "p"\n[models.p]\nname = "openai-chat:x"\nbase_url = "{model.url}"\napi_key_env = "OTHER_KEY"\n'
    FILE.write_text(profile)
    refused = cli("run", "hi")
    assert (refused.code, model.requests) == (2, []) and "backstay trust" in refused.err
    assert model.url in cli("trust").err
    FILE.write_text('instructions = "This needs no trust."\n' + profile)
    assert cli("run", "hi").code == 0 and model.keys == ["Bearer other-key"]
    FILE.write_text(profile.replace("/v1", "/v2"))
    assert cli("run", "hi").code == 2
    FILE.write_text(profile)
    assert cli("trust", "--forget").code == 0 and cli("run", "hi").code == 2


def test_a_project_cannot_widen_the_sandbox_until_it_is_trusted(cli, model, wall, tmp_path, terminal):
    (tmp_path / "out").mkdir()
    FILE.write_text(PLAIN + '[sandbox]\nwrite = "../out"\n')
    model.script = [call("execute", command="echo x > ../out/file"), "Done."]
    child = terminal("trust")
    child.expect("sandbox.write.*Trust these settings.*: ")
    child.sendline("n")
    assert ended(child) == 1
    assert "ignored: sandbox.write" in cli("run", "go").err and lines("../out/file") == []
    cli("trust")
    assert "ignored" not in cli("run", "go").err and lines("../out/file") == ["x"]


def test_a_project_cannot_loosen_the_users_own_settings(cli, model):
    write_own(PLAIN + 'approval = "writes"\nbudget = {steps = 2}\n[[rules]]\nverdict = "deny"\ntool = "ls"\n')
    loose = 'approval = "declared"\nbudget = {steps = 9}\n'
    FILE.write_text(f'{loose}[agents.a]\n{loose}[[rules]]\nverdict = "allow"\ntool = "*"\n')
    model.script = [call("ls"), call("write_file", path="a", content="x"), "Done."]
    waiting = cli("run", "go", "--agent", "a")
    assert waiting.code == 3 and "shop.py" not in model.said("tool")[0]
    assert cli("approve", waiting.id("approval")).code == 4


def test_a_projects_limit_holds_with_no_trust(cli, model):
    FILE.write_text(PLAIN + "[[limits]]\ntokens = 10\n")
    done = cli("run", "hi")
    assert (done.code, model.requests) == (4, []) and "trust" not in done.err


@pytest.mark.long
def test_the_settings_can_choose_a_container(cli, model, engine, ordinary, monkeypatch):  # noqa: F811
    monkeypatch.chdir(ordinary.folder())
    Path(".git").mkdir(0o777)
    ordinary.own(Path(".git"))
    write_own(f'{PLAIN}[sandbox]\nbackend = "{engine.__name__}"\nimage = "{IMAGE}"\n')
    model.script = [call("execute", command="readlink /bin/sh > made; touch .git/x"), "Done."]
    assert cli("run", "go").code == 0
    assert lines("made") == ["busybox"] and "Read-only" in model.said("tool")[0]
