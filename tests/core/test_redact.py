import base64
import json
import random
import re
import sysconfig
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay.core.redact import MAX_SECRET, StreamRedactor, clip, excerpt, printable, redact, redact_value
from tests.components import shared
from tests.core.made_up_secrets import KEYS, URLS, made_up

RANDOM = "aB3dE5gH7j" * 4
KEY = "sk-" + "proj-" + RANDOM
BEGIN, END = (f"-----{edge} RSA PRIVATE" + " KEY-----" for edge in ("BEGIN", "END"))
# What lies between « and » must go, and the rest must stay.
SECRETS = [
    '{"password": "«correct horse»", "user": "ann"}',
    r'{"apiKey":"«a\"b\\»","n":1}',
    r'"{\"client_secret\": \"«a\\\"b»\", \"n\": 1}"',
    r'"{\\\"token\\\": \\\"«abc»\\\"}"',
    r'"A=1\nDB_PASSWORD=«swordfish»\nB=2"',
    "{'access_token': '«abc»'}",
    '{"password": «123456», "n": 1}',
    '{"password": "«!@#$%^&*»"}',
    "db:\r\n  password: «supersecret»\r\n  host: x",
    "secret: |\n  «one\n  two»\nnext: 1",
    "X-Api-Key: «abc123def»",
    "Authorization: Bearer «abc»\nHost: x",
    "curl -H 'authorization: token «abc»' x",
    'Cookie: «a=1; b="t\\"wo"»\nHost: x',
    "https://x.test/?a=1&access_token=«abc»&b=2",
    f"https://x.test/?X-Amz-Signature=«{RANDOM}»&b=2",
    "export API_KEY=«a&b;c» && run",
    "PGPASSWORD=«Xy7(ab» psql",
    "CACHE_PASSWORD=«abc» S3_SECRET_KEY=«abc» API_KEY_2=«abc»",
    f"STRIPE_KEY=«{RANDOM}»",
    'password = "«hunter»"',
    'password: str = "«hunter»"',
    "password = «hunter2»",
    "login with password=«supersecret» now",
    'os.environ["API_KEY"] = "«abc»"',
    "Server=x;Pwd=«hunter2»;Port=1",
    "run --token «abc» --api-key=«def» --password '«g h»' --verbose",
    f"send Bearer «{RANDOM}».",
    f"Basic «{base64.b64encode(b'ann:hunter').decode()}»",
    "postgres://ann:«p@ss»@db.test/x redis://:«pw»@cache",
    f"https://«{RANDOM}»@git.test/x",
    f"key:\n«{BEGIN}\n{RANDOM}\n{END}»\ndone",
    rf'"«{BEGIN}\n{RANDOM}\n{END}»\n"',
    f"«{BEGIN}\n{RANDOM}»",
    f"密钥是«{KEY}»。",
    f"\x1b[1m«{KEY}»\x1b[0m",
    *(f"use «{start}{RANDOM}»." for start in ("sk-ant-", "ghp_", "github_pat_", "xoxb-", "AIza", "hf_", "sk_live_")),
    "id «AKIA" + "A1B2C3D4E5F6G7H8» ok",
    f"«eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}».",
    f"404 for 'https://discord.com/api/webhooks/123456789012345678/«{RANDOM}»?wait=true'",
    f"https://ann:«pw»@ci.test/hooks/«{RANDOM}»/run/«{RANDOM}».",
    f"https://shop.test/share/«{RANDOM}»",
    "curl -s -u ann:«hunter» https://x.test",
    "<user>ann</user><password>«hunter»</password>",
    "My password is «hunter2». Thanks",
    "db:\n  password: «mySecretPass»\n  host: x",
    'password = "«password»"; secret_key = "«my-secret-key»"; passphrase = "«This is my secret»"',
    "DB_PASSWORD=«abc.def»",
    'passphrase = "«Please let me in»"; password = "«hunterxxxx»"',
]
ORDINARY = [
    "token = lexer.next()",
    "max_tokens=100, input_tokens: 123456",
    "def login(user: str, password: str, token: Token | None = None): ...",
    "    password: str\n    secret: SecretStr\n",
    'api_key = os.environ["X"]',
    'API_KEY=os.getenv("X")',
    "connect(password=password, token=self.token, secret=given)",
    'password = input("Password: ").strip() or ask("Token:", "x")',
    'if token == "abc": pass',
    "the bearer of bad news has a basic understanding",
    "The secret: always be kind. Use the --token flag.",
    "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 id 123e4567-e89b-12d3-a456-426614174000",
    f'{{"idempotency_key": "{RANDOM}", "next_page_token": "{RANDOM}", "key1": "value1", "token": null}}',
    'API_KEY=$API_KEY TOKEN=${TOKEN} password="<yours>" f"Bearer {token}"',
    "https://x.test:8080/a@b ssh://git@x.test/y PWD=/home/ann2",
    "task-0123456789abcdefghij sk-learn-compatible-estimators",
    f'text.startswith("{BEGIN}")',
    '"jsonwebtoken": "^9.0.2", "cookie": "0.7.1", tiktoken = ">=0.5, <1"',
    "password: form?.password\nid-token: write\nauth: httpx2.Auth\ntoken: &String",
    'errors = {"password": "Password is required", "token": "Must be at least 8 characters", "secret": "string"}',
    'labels = {"password": "Password", "newPassword": "New password"}; REFRESH_TOKEN = "refresh_token"',
    "send({\n  refresh_token: refreshToken\n})\nvar token = mapToken2;\ntoken = uuid.uuid4().hex",
    "$token = $this->token; const auth = !req.headers.get('x'); f(API_KEY=settings.API_KEY)",
    'api_key="sk-..." API_KEY=your-api-key-here "Authorization": "Basic " + login; session_cookie = "session"',
    "The password is required, and the password is base64-encoded. Run docker run -u 1000:1000, or tool <token> x.",
    "private_key: Ed25519PrivateKey\nprivate_key = ed25519.Ed25519PrivateKey.generate()\nsk-ecdsa-sha2-nistp256",
    "fw_update_interval_in_seconds re_compiled_pattern_for_names ops_getUserAccountByEmailAddress",
    "https://github.com/acme/hooks/commit/9fceb02d0ae598e95dc970b74767f19372d61af8",
    "https://api.shop.test/v1/orders/123e4567-e89b-12d3-a456-426614174000?code=SUMMER",
    f"https://docs.google.com/document/d/{RANDOM}/edit https://checkout.stripe.com/c/pay/cs_test_{RANDOM}",
    "https://docs.test/webhooks/how-to-set-up-oauth2-in-10-minutes src/hooks/useAuthenticatedUserProfile.ts",
    f"call_{RANDOM} msg_{RANDOM} https://cdn.test/img/{RANDOM}.png",
]
PLAIN = [re.sub("[«»]", "", case) for case in SECRETS]


def streamed(chunks):
    stream = StreamRedactor()
    return "".join(map(stream.feed, chunks)) + stream.flush()


@pytest.mark.parametrize("case", SECRETS, ids=range(len(SECRETS)))
def test_the_secret_goes_and_the_rest_stays(case):
    text, expected = re.sub("[«»]", "", case), re.sub("(?s)«.*?»", "[redacted]", case)
    assert redact(text) == expected
    assert streamed(text) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize("kind", KEYS | URLS)
def test_common_keys_and_tokens_in_addresses_are_hidden(kind):
    chance = random.Random(kind)
    for _ in range(5):
        whole, secret = made_up((KEYS | URLS)[kind], chance)
        shown = redact(text := f"401 for {whole} (try again)")
        assert secret[:12] not in shown and secret[-12:] not in shown
        assert shown.startswith("401 for ") and shown.endswith(" (try again)")
        assert streamed(text) == shown


def test_data_that_only_describes_a_secret_is_left_alone():
    data = {"jsonwebtoken": "^9.0.2", "password": "Password is required", "token": {"type": "string"}}
    assert redact_value(data) == data


@pytest.mark.parametrize("text", ORDINARY, ids=range(len(ORDINARY)))
def test_prose_and_code_are_left_alone(text):
    assert redact(text) == text


def test_real_code_and_conversations_are_left_alone():
    library = Path(sysconfig.get_path("stdlib"))
    names = ("tokenize.py", "netrc.py", "getpass.py", "secrets.py", "smtplib.py", "ftplib.py", "urllib/parse.py")
    for path in [*(library / name for name in names), shared("trajectories/telecom.jsonl")]:
        assert "[redacted]" not in redact(path.read_text("utf-8")), path


def test_a_variable_is_hidden_from_when_it_is_set(monkeypatch, tmp_path):
    value = 'blue "moon"/42'
    assert redact(value) == value
    monkeypatch.setenv("SHOP_TOKEN", value)
    assert redact(f"{value} {json.dumps(value)} {quote(value, safe='')}") == '[redacted] "[redacted]" [redacted]'
    assert streamed(f"a {value} b") == "a [redacted] b"
    for name, ordinary in [("A_TOKEN", "a1"), ("A_PASSWORD", "postgres"), ("A_CREDENTIALS", str(tmp_path))]:
        monkeypatch.setenv(name, ordinary)
        assert redact(ordinary) == ordinary
    monkeypatch.delenv("SHOP_TOKEN")
    assert redact(value) == value


def test_data_is_redacted_by_key_and_by_content():
    data = {"Password": 1234, "credentials": {"a": ["x", None, True]}, "log": (f"a {KEY}", 1), KEY: 1, "max_tokens": 5}
    assert redact_value(data) == {
        "Password": "[redacted]",
        "credentials": {"a": ["[redacted]", None, True]},
        "log": ("a [redacted]", 1),
        "[redacted]": 1,
        "max_tokens": 5,
    }
    assert data["Password"] == 1234


def test_data_may_be_deep_or_circular():
    deep = [KEY]
    for _ in range(20_000):
        deep = [deep]
    copy = redact_value(deep)
    while isinstance(copy, list):
        (copy,) = copy
    assert copy == "[redacted]"
    loop = []
    loop.append(loop)
    assert redact_value([loop, loop]) == [["[circular]"], ["[circular]"]]


PIECES = [*"\"'\\\n\r =:@&?|[(,.-a7é語", "token", "password", "Cookie", "Authorization", "Bearer ", "--", "://", "str"]
PIECES += ["token=", 'secret":', "overlap-1-over", "lap-1-over", "sk-", RANDOM, BEGIN, END, "x" * 130]
PIECES += [
    "/",
    "/hooks/",
    "url: /",
    "1234567:AA",
    "?code=",
    "curl -u ",
    "password is ",
    "<token>",
    "</",
    "secret_",
    "aB",
]


@pytest.mark.long
@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES) | st.sampled_from(PLAIN + ORDINARY), max_size=14), st.integers(0, 999))
def test_where_a_stream_is_split_makes_no_difference(pieces, seed):
    text = "".join(pieces)
    cuts = sorted(random.Random(seed).choices(range(len(text) + 1), k=6))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOP_SECRET", "overlap-1-over")
        assert streamed(text) == redact(text)
        assert streamed(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == redact(text)


@pytest.mark.parametrize(
    "text", ["The token is a basic key: see https://x.test/a for more. " * 3, "访问token无效，请重试。" * 9]
)
def test_prose_is_not_held_back(text):
    stream, shown = StreamRedactor(), 0
    for fed, letter in enumerate(text, 1):
        shown += len(stream.feed(letter))
        assert fed - shown <= 12


@pytest.mark.parametrize(
    "start", ['password="', "TOKEN=", BEGIN + "\n", KEY, "secret: |\n ", "Cookie: a="], ids=range(6)
)
def test_a_secret_without_an_end_is_held_only_so_far(start):
    text, stream, out = start + "a1" * 15_000, StreamRedactor(), []
    for at in range(0, len(text), 3):
        out.append(stream.feed(text[at : at + 3]))
    assert "a1" * 100 in "".join(out[: 20_000 // 3])
    assert "".join(out) + stream.flush() == redact(text)


@pytest.mark.parametrize(
    "unit",
    [
        "/hook",
        "://a/",
        "pat-",
        "curl -u ",
        "<token>",
        "token=(",
        "key",
        'key="',
        "://",
        "sk-",
        "eyJ-",
        "\\",
        " ",
        "bearer ",
        "token:\\",
    ],
)
def test_repetitive_text_does_not_take_quadratic_time(unit):
    assert redact(unit * (200_000 // len(unit)) + f"\n\n{KEY}").endswith("\n[redacted]")


@pytest.mark.parametrize("limit", [0, 50, 101, 4000])
def test_clipping_counts_what_it_leaves_out(limit):
    text = "".join(map(str, range(3000)))
    head, count, tail = re.fullmatch(r"(\d*)\n\[\.\.\. ([\d,]+) .*\]\n(\d*)", clip(text, limit)).groups()
    assert text.startswith(head) and text.endswith(tail)
    assert len(head) + int(count.replace(",", "")) + len(tail) == len(text)
    assert limit - 2 <= len(clip(text, limit)) <= max(limit, 40)
    assert clip(text[:limit], limit) == text[:limit]


@pytest.mark.parametrize("middle", [500, 100_000])
def test_a_cut_exposes_no_part_of_a_secret(middle):
    block = f"{BEGIN}\n{'Z' * (MAX_SECRET - 100)}\n{END}"
    for secret in ('password="' + "Z" * 300 + '"', block):
        for edge in range(0, 260, 13):
            shown = excerpt("." * edge + f" {secret} {'.' * middle} {secret} " + "." * edge, 200)
            assert "Z" not in shown and "left out" in shown and len(shown) <= 200


def test_an_excerpt_of_plain_text_is_its_clip():
    text = "0123456789" * 1_600_000
    assert excerpt(text, 4000) == clip(text, 4000)


def test_controls_are_shown_and_not_obeyed():
    assert printable("a\r\n\tb\r\x1b[2J\x00\x7f\x9b\u202e\u2066\ud800 é語") == (
        "a\n\tb" + r"\r\x1b[2J\x00\x7f\x9b\u202e\u2066\ud800 é語"
    )
