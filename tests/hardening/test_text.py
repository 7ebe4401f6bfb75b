"""Random queries, commands, cron expressions, skill files and imported conversations."""

import contextlib
import itertools
import subprocess
from datetime import UTC
from zoneinfo import ZoneInfo

from backstay import InvalidInput
from backstay.guard import commands
from backstay.memory import dates
from backstay.schedules import ticks
from backstay.skills.format import parse, with_version
from backstay.testing import call
from tests.components import program
from tests.context.windows import worker
from tests.engine.stage import parrot
from tests.hardening.dice import rounds, swap_a_value

SYNTAX = [*"\"'*^:()[]{}+-.,\\%_#  \n\0", " AND ", " NOT ", "NEAR(", "terms:", "ß", "İ", "ﬁ", "发票", "😀", "\u0301"]
DATES = ["2024", "0", "13", "31", "99", " May ", "feb", "1st", "年", "月", *"-/.:T+Z ", "pm", "٣", "²", "in "]


def test_no_query_is_syntax_to_memory(rt):
    wanted = rt.memory.add("walrus", scope="ann")
    for dice in rounds(150):
        query = dice.soup([*SYNTAX, *DATES, "\ud800"], 12)
        assert [hit.id for hit in rt.memory.search(f"walrus {query}", scope="ann")] == [wanted], query
        assert rt.memory.search(query, scope="ann") == [], query


def test_any_date_is_read_or_refused():
    read = 0
    for dice in rounds(3000):
        with contextlib.suppress(InvalidInput):
            read += dates.moment(dice.soup(DATES, 9)).tzinfo is UTC
    assert read


def test_recall_finds_any_phrase_that_was_said(rt):
    for dice in rounds(1):
        phrases = [f"<{number}{dice.soup(SYNTAX, 8)}>" for number in range(15)]
        thread = rt.create_thread(history=[{"role": "user", "content": f"{'ab ' * 200}{each}"} for each in phrases])
        rt.compact(thread)
        for number, phrase in enumerate(phrases):
            agent = worker([call("recall", query=phrase, message=dice.choice([None, number])), "Done"], 80_000)
            run = rt.run(agent, "Go", thread=thread)
            answer = agent.model.requests[-1].messages[-1]
            assert answer.outcome == "ok" and f"[message {number}, user" in answer.text.split("\n")[1], phrase
            rt.rewind(run.id)


def test_a_simple_command_has_the_words_that_real_shells_give_it(tmp_path):
    pieces = [*"''\"\"\\\\   \t\n;&|#$`()<>!=%^}],:é", "x", "x", "x"]
    lines = [line for dice in rounds(6000) if commands.is_simple(line := "one " + dice.soup(pieces, 7))]
    assert len(lines) > 500
    script = "one() { for word; do printf '%s\\0' \"$word\"; done; printf '\\1'; }\n" + "\n".join(lines) + "\n"
    for shell in ("bash", "sh"):
        done = subprocess.run([program(shell)], input=script.encode(), capture_output=True, cwd=tmp_path)
        for line, words in zip(lines, done.stdout.decode().split("\1")[:-1], strict=True):
            assert commands._words(line)[1:] == words.split("\0")[:-1], line


def test_a_cron_expression_is_refused_or_comes_due_again_and_again():
    pieces = [*"0123579*,-/#?LW", "*/", "31", "60", "MON", "feb", "²", "٣", "@daily", "9" * 30]
    taken = 0
    for dice in rounds(1000):
        fields = [dice.soup(pieces, 3) if dice.random() < 0.4 else "*" for _ in range(dice.choice([5, 5, 5, 6]))]
        zone = ZoneInfo(dice.choice(["UTC", "America/New_York", "Australia/Lord_Howe", "America/Santiago"]))
        now = dice.choice([1772953200, 1793512800, 1775314800, 1788667200]) + dice.uniform(-4000, 4000)  # clocks change
        with contextlib.suppress(InvalidInput):
            cron = ticks.checked(" ".join(fields), zone, now, seconds=False)
            times = [now, *itertools.islice(ticks.after(cron, zone, now), 4)]
            assert len(times) == 5 and times == sorted(set(times)), (cron, zone, now)
            assert ticks.runs_owed(cron, zone, times[1], times[4], "all") == 4, (cron, zone, now)
            taken += 1
    assert taken > 50


def test_a_damaged_skill_file_is_read_or_refused_and_can_get_a_new_version():
    lines = ["name: a", "description: >", "  Use when: é", "allowed-tools: [Read]", "metadata:", "  version: 1", "---"]
    lines += ["metadata: {a: b}", "metadata: 3", "version: 2020-13-45", "? [a]", "<<: 1", "x: !!int y", "  - a", "..."]
    read = 0
    for dice in rounds(400):
        text = dice.choice(["\n", "\r\n"]).join(["---", *dice.sample(lines, k=dice.randrange(7)), "---", "Body"])
        data = bytearray(text.encode(dice.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
        if dice.random() < 0.3:
            data[dice.randrange(len(data))] = dice.randrange(256)
        with contextlib.suppress(InvalidInput):
            skill = parse(bytes(data), "a")
            newer = parse(with_version(bytes(data), "7.7"), "a")
            assert (newer.body, newer.name) == (skill.body, skill.name), data
            is_tidy = text.count("metadata") < 2 and "YAML" not in str(newer.warnings)
            assert newer.version == "7.7" or not is_tidy, data
            read += 1
    assert read > 100


def test_a_damaged_history_is_refused_or_can_be_continued(rt):
    outcomes, agent = set(), parrot()
    for dice in rounds(150):
        calls = [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]
        history = [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "content": "Seen"},
        ]
        try:
            thread = rt.create_thread(history=swap_a_value(history, dice))
        except InvalidInput:
            outcomes.add("refused")
        else:
            outcomes.add(rt.run(agent, "Go", thread=thread).output)
    assert outcomes == {"refused", "Go"}
