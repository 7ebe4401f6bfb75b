"""What is in a project's .env and key files reaches the provider only after an approval."""

import base64
import json
import random

import pytest

from backstay.cli.terminal_agent.secret_values import PLACEHOLDER, SecretValues, holds_secrets
from tests.cli.conftest import call

DICE = random.Random(0)
KEY, NESTED, PEM_LINE = (base64.b32encode(DICE.randbytes(size)).decode() for size in (20, 15, 40))
PHRASE = "correct horse battery"


@pytest.fixture
def secrets(project):
    (project / ".env").write_text(f"PORT=3000\nexport SHOP={KEY}\nDB_PASSWORD='{PHRASE}' # old\n")
    (project / "api").mkdir()
    (project / "api/.env.local").write_bytes(f"UPSTREAM={NESTED}\r\n".encode("utf-16"))
    (project / "tls.pem").write_text(f"-----BEGIN PRIVATE KEY-----\n{PEM_LINE}\n-----END PRIVATE KEY-----\n")


def leaked(model):
    sent = json.dumps(model.requests)
    encoded = base64.b64encode(f"PORT=3000\nexport SHOP={KEY}".encode()).decode()[32:52]
    return [each for each in (KEY[:14], NESTED, PEM_LINE[:14], PHRASE, encoded) if each in sent]


def test_no_route_takes_a_secret_to_the_provider(cli, model, wall, secrets, project):
    (project / "AGENTS.md").symlink_to(".env")
    model.script = [
        call("read_file", path=".env"),
        call("read_file", path="api/.env.local"),
        call("grep", pattern=".", regex=True, ignored=True),
        call("edit_file", path=".env", old="export SHOP=x", new="y"),
        call("execute", command='. ./.env; echo "$SHOP $DB_PASSWORD"; cut -c1-30 .env tls.pem; base64 .env'),
        call("execute", command="mv tls.pem moved; cat moved"),
        call("write_file", path=".env", content="SHOP=[withheld: SHOP in .env]\n"),
        "Done.",
    ]
    assert cli("run", *model.options, "look at @.env and @tls.pem").code == 0
    said = model.said("tool")
    assert leaked(model) == [] and len(said) == 7
    assert "PORT=3000\n     2\texport SHOP=[withheld: SHOP in .env]" in said[0]
    assert "would destroy the real value" in said[-1] and KEY in (project / ".env").read_text()


def test_the_explorer_only_reads_sees_no_secrets_and_uses_the_runs_model(cli, model, secrets, project, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url + "/elsewhere")
    (project / "backstay.toml").write_text('model = "openai-chat:default"\n')

    def turn(own, explorers):
        return lambda body: explorers if "cannot change anything" in body["messages"][0]["content"] else own

    model.script = [
        turn(call("explore", task="which port?"), call("read_file", path=".env")),
        turn("It is 3000.", call("write_file", path="made", content="")),
        "3000",
    ]
    assert cli("run", *model.options, "--temperature", "0.25", "go").out.strip() == "It is 3000."
    explorer = model.requests[1]
    assert [each["function"]["name"] for each in explorer["tools"]][:4] == ["ls", "read_file", "glob", "grep"]
    assert (explorer["model"], explorer["temperature"], model.said("tool")) == ("test", 0.25, ["3000"])
    assert leaked(model) == [] and "withheld" in json.dumps(model.requests) and not (project / "made").exists()


def test_an_approval_reveals_that_file_alone(cli, model, secrets):
    model.script = [call("reveal_secrets", path="api/.env.local"), call("read_file", path=".env"), "Done."]
    waiting = cli("run", *model.options, "go")
    assert waiting.code == 3 and leaked(model) == []
    assert cli("approve", waiting.id("approval")).code == 0
    assert leaked(model) == [NESTED]


@pytest.mark.parametrize(
    ("name", "content", "text", "shown"),
    [
        (".env", "DB_PASSWORD=postgres", "postgres: DB_PASSWORD=postgres", "postgres: DB_PASSWORD=*"),
        (".env", "PASS=hunter2", "is hunter2, not hunter22", "is *, not hunter22"),
        (".env", "PIN=1234\nPORT=8080", "PIN=1234 PORT=8080 1234", "PIN=* PORT=8080 1234"),
        (".env", "URL=http://localhost:3000/api", "http://localhost:3000/api", "http://localhost:3000/api"),
        (".env", "DB=pg://ann:s3cr%40t-pw@db/shop", "s3cr@t-pw at pg://ann:s3cr%40t-pw@db/shop", "* at *"),
        (".env", "# OLD=Retired-Value\n# Note: see the manual", "Retired-Value: see the manual", "*: see the manual"),
        (".env", 'A="Two\\nLines here"', 'Two\nLines here "Two\\nLines here"', '* "*"'),
        (".npmrc", "//host/:_authToken=Abc-Def-Ghi\nfund=sometimes-1", "Abc-Def-Ghi sometimes-1", "* sometimes-1"),
        (".netrc", "machine m login ann password Tr0ub4dor", "ann Tr0ub4dor", "ann *"),
        (
            "credentials.json",
            '{"id":"shop-proj","client_secret":"Abc-Def-Ghi"}',
            "shop-proj Abc-Def-Ghi",
            "shop-proj *",
        ),
        ("ca.pem", f"-----BEGIN CERTIFICATE-----\n{PEM_LINE}\n", PEM_LINE, PEM_LINE),
        ("master.key", KEY, f"{KEY[:20]}\n{KEY[20:]}", "*\n*"),
    ],
)
def test_which_values_are_withheld(name, content, text, shown):
    values = SecretValues()
    values.add_file(name, content.encode())
    assert holds_secrets(name) and PLACEHOLDER.sub("*", values.withheld_from(text)) == shown


def test_examples_and_public_keys_are_not_secret():
    assert not any(map(holds_secrets, [".env.example", "id_rsa.pub", "environment.ts", "keys.py", ".env.local.sample"]))
