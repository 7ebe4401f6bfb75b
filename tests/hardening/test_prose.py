"""Readers of free text lose nothing that they should keep, and keep nothing that they should drop."""

import base64
import json
import re
import string
import subprocess

from backstay import InvalidInput
from backstay.cli.terminal_agent.secret_values import SecretValues
from backstay.cli.times import parse_time
from backstay.core import cuts, docstrings
from backstay.models import reasoning_marks
from backstay.models.failures import Fault
from backstay.sandbox.gitignore import IgnoreRules
from backstay.server.markup import MAX_DEPTH, Element, Markup
from tests.hardening.dice import rounds, swap_a_value

WORD = re.compile(r"w\d+w")


def with_words(rng, pieces, most):
    """Return a soup of the pieces in which each word, such as `w3w`, is different."""
    chosen = rng.choices([*pieces, *[None] * (len(pieces) // 2)], k=rng.randint(0, most))
    return "".join(f"w{number}w" if piece is None else piece for number, piece in enumerate(chosen))


def test_each_word_of_a_reply_is_reasoning_or_answer():
    marks = [mark for section in reasoning_marks.MARKERS.values() for mark in section]
    pieces = [*rounds(1).__next__().sample(marks, 12), "</think>", "</THINK>", "</mm:think>", *'\n\n  "`.{}İ', "```"]
    for rng in rounds(1000):
        text = with_words(rng, pieces, 12)
        reasoning, answer = reasoning_marks.split_unopened(text)
        assert sorted(WORD.findall(reasoning + answer)) == sorted(WORD.findall(text)), text


def test_any_refusal_can_be_asked_every_question():
    questions = [name for name, member in vars(Fault).items() if isinstance(member, property)]
    phrases = ["max_tokens ", "context length ", "exceeds ", "9" * 5000, "1,024 ", "٤٢٩", "<b>", "rate limit ", "\0"]
    for rng in rounds(300):
        error = {"message": rng.soup(phrases, 6), "code": 400, "type": "x", "param": "y", "metadata": {"raw": "z"}}
        body = json.dumps(swap_a_value({"error": error | {"details": {"error_code": "c"}}}, rng)).encode()
        fault = Fault.read(rng.choice([body, rng.cut(body)[0], b"[" * 5000]), rng.choice([None, 400, 429, 500, 503]))
        answers = {name: getattr(fault, name) for name in questions}
        assert not (answers["is_overflow"] and answers["is_rate_limit"])
        assert not (answers["is_unserved"] and fault.status is None)


def texts_of(element, depth=0):
    assert depth <= 2 * MAX_DEPTH + 2
    assert not str(element.attributes.get("href", "")).lower().startswith("javascript:")
    yield from map(str, element.attributes.values())
    for child in element.children:
        yield from texts_of(child, depth + 1) if isinstance(child, Element) else [child]


def test_markdown_shows_every_word_and_makes_no_script_link():
    pieces = [*"\n\n\n  *_`#\\<&\t\r\0\f", "> ", "- ", "1. ", "- [x] ", "~~", "\n```\n", "---", "> " * 25, "- " * 12]
    pieces += ["[", "![", "](x)", "](javascript:x)", "<script>", " http://example.com/ ", "\u2028"]
    for rng in rounds(250):
        text = with_words(rng, pieces, 30)
        shown = "".join(each for block in Markup().markdown(text) for each in texts_of(block))
        after_fences = {word for line in re.findall(r"(?:```|~~~)[^\n\r]*", text) for word in WORD.findall(line)}
        assert set(WORD.findall(text)) - after_fences <= set(WORD.findall(shown)), text


def test_highlighted_code_adds_up_to_its_text():
    pieces = [*"\n\r\t \"'`#$<>{}\\\ufeff", "/*", "def ", "<?php", "1.5", '"""']
    for rng in rounds(100):
        text = with_words(rng, pieces, 20)
        code = Markup().code(text, rng.choice(["python", "json", "console", "sh", "unknown"]))
        assert "".join(each if isinstance(each, str) else each.children[0] for each in code.children) == text


def test_a_secret_is_withheld_however_its_file_is_written_and_it_is_shown():
    forms = {
        ".env": ["API_KEY={}", "export API_KEY='{}'", 'API_KEY = "{}" # live', "# API_KEY={}", "DB=pg://me:{}@db/shop"],
        "secrets.yaml": ["token: {}", '  password: "{}"', "- token: '{}'"],
        "credentials.json": ['{{"user": "me", "secret": "{}"}}'],
        ".netrc": ["machine example.com login me password {}"],
    }
    for rng in rounds(200):
        secret = "".join(rng.choices(string.ascii_letters, k=rng.randint(16, 40))) + "7"
        name = rng.choice(list(forms))
        around = [rng.soup(["A=1", "B='x'", "C=", "# it's", " ", "é", "\n", "\n", '"', "="], 6) for _ in range(2)]
        lines = "\n".join([around[0], rng.choice(forms[name]).format(secret), around[1]])
        data = lines.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        (values := SecretValues()).add_file(name, data)
        for shown in (secret, secret[2:15], secret.encode().hex(), base64.b64encode(secret.encode()).decode()):
            assert shown[:13] not in values.withheld_from(f"It is {shown}."), lines
        assert values.withheld_from("def main(): pass") == "def main(): pass"


def test_no_part_of_a_value_that_was_cut_remains():
    for rng in rounds(500):
        text = rng.soup(["filler ", "[", "]", "left out", "\n"], 80) + "§" * rng.randint(2, cuts.MARGIN) + " end"
        cut = cuts.start_of(text, rng.randint(text.index("§") + 1, text.rindex("§")))
        cleaned = cuts.without_cut_edges(rng.choice(["", cut]) + cut + rng.soup([" more", "]"], 3))
        assert "§" not in cleaned and cuts.without_cut_edges(cleaned) == cleaned, cut


def test_each_word_of_a_docstring_is_in_the_description_or_in_a_note():
    pieces = ["\n", "\n", "\n\n", "\n    ", "\n        ", "\nArgs:\n    ", "\nParameters\n----------\n", "\nReturns:\n"]
    for rng in rounds(1000):
        # In NumPy's style, a lone word after the colon is a type, which the schema gives instead.
        notes = rng.sample(["a: the ", "b (int): ", "\n:param c: ", "d, e: the ", "f : int\n    ", "other: "], 6)
        text = "".join(with_words(rng, pieces, 4).replace("w", f"w{n}", 1) + note for n, note in enumerate(notes))
        description, found = docstrings.split(text, "abcdef")
        assert set(WORD.findall(text)) <= set(WORD.findall(" ".join([description, *found.values()]))), text


def test_a_gitignore_file_leaves_out_what_git_does(tmp_path):
    files = ["a", "b.c", "#a", "!a", "a b", "d/a", "d/b.c", "d/e/a", "d/e/f/b.c", "e/a", "e/d/b"]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    subprocess.run(["git", "init", "-q", "--template="], cwd=tmp_path, check=True)
    names = ["a", "b.c", "d", "e", "*", "*.c", "**", "?", "[a-d]", "[!a]", "\\#a", "\\!a", "#a", "a b", "a\\ b", "["]
    names += ["*[", "[[:alpha:]]", "[/a]", "[![:digit:]].c"]
    for rng in rounds(100):
        paths = ("/".join(rng.choices(names, k=rng.choice([1, 1, 2, 3]))) for _ in range(rng.randint(1, 4)))
        text = "\n".join(rng.choice(["", "", "!", "/", "!/"]) + path + rng.choice(["", "", "/", " "]) for path in paths)
        (tmp_path / ".gitignore").write_text(text)
        (rules := IgnoreRules()).add(".", text.encode())
        listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path, text=True)
        assert {name for name in files if not rules.ignores(name)} == set(listed.splitlines()) - {".gitignore"}, text


def test_a_typed_time_is_read_with_its_zone_or_refused():
    pieces = ["2026-01-31", "0001-01-01", "9999-12-31", "T", " ", "23:59", "+23:59", "Z", "9" * 400, "٣", *"1.dhw-\0"]
    for rng in rounds(1000):
        try:
            assert parse_time("--since", rng.soup(pieces, 4)).tzinfo
        except InvalidInput as error:
            assert str(error).startswith("--since takes")
