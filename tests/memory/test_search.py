"""`rt.memory`, with no model."""

import asyncio
import sqlite3
import statistics
import subprocess
import sys
from contextlib import closing
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay import AsyncRuntime, Caller, InvalidInput, NotAllowed, NotFound, Scope
from benchmarks.memory import recalls
from tests.components import shared
from tests.postgres import sqlite_only


def found(rt, query, scope="ann", **options):
    return [hit.text for hit in rt.memory.search(query, scope=scope, **options)]


def add(rt, *texts, scope="ann", **about):
    return [rt.memory.add(text, scope=scope, **about) for text in texts]


@pytest.mark.long
async def test_recall_on_locomo_is_at_least_78_percent_with_no_model(store):
    async with AsyncRuntime(store) as rt:
        results = await recalls(rt, shared("locomo/dev.json"))
    at_ten = [recall for rows in results.values() for _, recall in rows]
    assert len(at_ten) == 760
    assert statistics.mean(at_ten) >= 0.78


def test_hits_come_best_first_and_outlive_the_runtime(runtime):
    ids = add(runtime(), "A red boat", "A red car with red seats", "A blue bicycle")
    hits = runtime().memory.search("red boats?", scope="ann")
    assert [hit.id for hit in hits] == ids[:2]
    assert hits[0].score > hits[1].score > 0
    assert found(runtime(), "red boats?", k=1) == ["A red boat"]


def test_an_answer_is_found_by_its_question_within_one_source_only(rt):
    add(rt, "What is your dog called?", source="monday")
    add(rt, "Unrelated, and added in between", source="tuesday")
    add(rt, "Rex.", "Nice.", "Far away.", source="monday")
    assert found(rt, "dog") == ["What is your dog called?", "Rex.", "Nice."]


def test_a_long_item_does_not_win_by_holding_every_word(rt):
    short = "The walrus sleeps on the ice for most of the afternoon"
    add(rt, short, " ".join(f"word{n}" for n in range(5000)) + " walrus")
    assert found(rt, "walrus")[0] == short


def test_a_query_that_names_a_speaker_or_a_date_prefers_their_items(rt):
    for speaker, at in [("Bo", "2024-03-05"), ("Cy", "2024-03-09"), ("Bo", "2023-07-01")]:
        add(rt, "I went sailing", speaker=speaker, at=at)

    def best(query):
        return rt.memory.search(query, scope="ann")[0].at.date().isoformat()

    assert best("Where did Cy go?") == best("Cy") == best("sailing on 9th March") == "2024-03-09"
    assert best("sailing on March 5, 2024") == best("2024-03-05") == best("2024年3月5日") == "2024-03-05"
    assert best("sailing in July") == best("2023") == "2023-07-01"
    assert found(rt, "we march") == []


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("我住在北京的胡同里", "北京"),
        ("我的猫很可爱", "猫"),
        ("来週は東京タワーに行きます", "タワー"),
        ("ｶﾀｶﾅで書く", "カタカナ"),
        ("ฉันชอบกินข้าวผัดมาก", "ข้าวผัด"),
        ("저는 서울에서 살아요", "서울"),
        ("新しいiPhoneを買った", "IPHONE"),
        ("मुझे किताबें पसंद हैं", "किताबें"),
        ("Café in ZÜRICH", "cafe"),
        ("cafe\u0301", "CAFÉ"),
        ("Große Straße", "STRASSE"),
        ("Łódź", "lodz"),
        ("İSTANBUL", "istanbul"),
        ("Ёлка в МОСКВЕ", "елка"),
        ("كَتَبَ الدرس", "كتب"),
        ("I like 🍕", "🍕"),
        ("She bought two puppies", "buying a puppy"),
        ("To be or not to be", "to be"),
        ("order_id A-1042", "a-1042"),
    ],
)
def test_any_script_is_searchable_whatever_its_case_and_accents(rt, text, query):
    add(rt, text, "天气 สวน 학교 Something else entirely")
    assert found(rt, query) == [text]


def test_no_query_is_syntax(rt):
    add(rt, "salt AND pepper", "sugar")
    for query in ['"salt', "NOT salt", "salt*", "terms:salt", "NEAR(salt", "salt\0\ud800", "x " * 10**6 + "salt"]:
        assert found(rt, query) == ["salt AND pepper"]
    assert found(rt, "") == found(rt, "*") == found(rt, " \n") == []


@settings(max_examples=25)
@given(text=st.text())
def test_any_text_can_be_kept_and_asked_for(rt, text):
    id = rt.memory.add(f"marker {text}", scope="ann")
    assert found(rt, f"{text} marker") == [f"marker {text}"]
    rt.memory.forget(id)


def test_another_scope_changes_neither_the_hits_nor_their_scores(rt):
    add(rt, "The code is 1234", "Thanks", source="chat")
    before = rt.memory.search("secret code", scope=Caller("ann", roles=["admin"]))
    for scope in ["bob", "ANN", Caller("ann", tenant="acme"), Scope(caller="ann", agent="a"), Scope(agent="ann")]:
        add(rt, "A secret code", source="chat", scope=scope)
        assert found(rt, "code", scope) == ["A secret code"]
    assert len(before) == 2
    assert rt.memory.search("secret code", scope=Scope(caller="ann")) == before
    assert found(rt, "secret") == []


def test_a_callers_view_has_only_their_scopes(rt):
    view = rt.as_caller(Caller("ann", tenant="acme"))
    own = [view.memory.add("tea", scope=scope) for scope in ("ann", Scope(caller="ann", agent="cook"))]
    others = [Caller("ann", tenant="other"), Caller("anna", tenant="acme"), Scope(tenant="acme", agent="cook")]
    foreign = [rt.memory.add("tea", scope=scope) for scope in ["ann", *others]]
    assert [item.id for item in view.memory.list()] == own[::-1]
    assert [hit.id for hit in view.memory.search("tea", scope="ann")] == own[:1]
    for scope in others:
        for method, text in [(view.memory.add, ["x"]), (view.memory.search, ["tea"]), (view.memory.list, [])]:
            with pytest.raises(NotAllowed):
                method(*text, scope=scope)
    for id in foreign:
        with pytest.raises(NotFound):
            view.memory.forget(id)
    assert len(rt.memory.list()) == 6


@sqlite_only
def test_a_forgotten_item_is_in_no_result_and_nowhere_in_the_files(rt, store):
    _, id, _ = add(rt, "Hello", "My password is xylophone", "Noted", source="chat")
    assert len(found(rt, "xylophone")) == 3
    rt.memory.forget(id)
    assert found(rt, "xylophone") == []
    assert found(rt, "hello") == ["Hello", "Noted"]
    assert not any(b"xylophon" in path.read_bytes() for path in store.parent.glob("agents.db*") if path.is_file())
    with pytest.raises(NotFound, match="forgotten already"):
        rt.memory.forget(id)
    with closing(sqlite3.connect(store)) as db:
        db.execute("INSERT INTO memory_terms (memory_terms, rank) VALUES ('integrity-check', 1)")


def test_a_new_item_does_not_inherit_the_words_of_a_forgotten_one(rt):
    rt.memory.forget(*add(rt, "apples"))
    add(rt, "pears")
    assert (found(rt, "apples"), found(rt, "pears")) == ([], ["pears"])


async def test_a_rare_word_is_found_among_many_items_with_common_ones(store):
    async with AsyncRuntime(store) as rt:
        wanted = await rt.memory.add("invoice for the walrus", scope="ann")
        await asyncio.gather(*(rt.memory.add(f"invoice paid {n}", scope="ann") for n in range(1200)))
        assert (await rt.memory.search("walrus invoice paid", scope="ann"))[0].id == wanted
        assert len(await rt.memory.search("invoice paid", scope="ann", k=1000)) == 1000


def test_list_pages_newest_first(rt):
    ids = [rt.memory.add("x", scope="ann", at=at) for at in (30, 10, 20, 20)]
    first = rt.memory.list(scope="ann", limit=2)
    rest = rt.memory.list(scope="ann", before=first[-1].id)
    assert [item.id for item in first + rest] == [ids[0], ids[3], ids[2], ids[1]]


WHEN = datetime(2023, 5, 8, 13, 56, tzinfo=UTC)


def test_a_time_is_read_in_any_usual_form(rt):
    exact = [WHEN, WHEN.replace(tzinfo=None), WHEN.astimezone(timezone(timedelta(hours=9))), WHEN.timestamp()]
    exact += ["2023-05-08T13:56:00Z", "1:56 pm on 8 May, 2023", " MAY 8th,  2023 13:56", "2023/5/8 1:56PM"]
    exact += ["Mon, 08 May 2023 10:26:00 -0330"]
    for forms, expected in [(exact, WHEN), ([date(2023, 5, 8), "8 May 2023"], WHEN.replace(hour=0, minute=0))]:
        for at in forms:
            rt.memory.add("x", scope=repr(at), at=at)
            assert rt.memory.list(scope=repr(at))[0].at == expected, at
    rt.memory.add("x", scope="hour", at="8 May 2023 at 1 pm")
    assert rt.memory.list(scope="hour")[0].at == WHEN.replace(minute=0)
    add(rt, "old", at="July 20, 1869")
    assert rt.memory.list(scope="ann")[0].at == datetime(1869, 7, 20, tzinfo=UTC)


def test_bad_input_is_refused_and_nothing_is_kept(rt):
    bad = [{"text": each} for each in ("", " ", None, "x" * 100_001)] + [{"scope": each} for each in ("", None, "a\nb")]
    bad += [{"at": each} for each in ("soon", "5/8/2023", "31 February 2023", float("nan"), 1e18, True)]
    for change in [*bad, {"source": ""}, {"speaker": 3}]:
        with pytest.raises(InvalidInput):
            rt.memory.add(**{"text": "x", "scope": "ann", **change})
    for change in [{"k": 0}, {"k": 1001}, {"query": None}, {"kinds": ["dreams"]}, {"kinds": []}]:
        with pytest.raises(InvalidInput):
            rt.memory.search(**{"query": "x", "scope": "ann", **change})
    assert rt.memory.list() == []


def test_searching_by_words_loads_no_heavy_package(store):
    code = """import sys, backstay
with backstay.Runtime(sys.argv[1]) as rt:
    rt.memory.add("tea", scope="ann")
    print(len(rt.memory.search("tea", scope="ann")), {"numpy", "onnxruntime", "aiohttp"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", code, store], text=True) == "1 set()\n"
