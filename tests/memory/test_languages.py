"""Search finds the other forms of a word, also in what earlier formats stored."""

import sqlite3
from contextlib import closing

import pytest

from backstay import Runtime
from backstay.memory import searcher
from tests.cli.conftest import cli
from tests.journal.archives import unpacked
from tests.journal.test_formats import FORMATS
from tests.postgres import ordinary_store

__all__ = ["cli", "ordinary_store"]
QUERIES = {
    "Ich spiele gern mit meinen Kindern": ["Kind", "spielen"],
    "Wir haben zwei Häuser": ["Haus", "Hauses"],
    "Elle adore les chevaux": ["cheval"],
    "A mi no me gustan las canciones": ["canción", "cancion", "gustar"],
    "Ontem comprei livros": ["comprar", "livro"],
    "Mangiamo sempre gelati": ["gelato", "mangiare"],
    "Wij lezen boeken": ["boek"],
    "Bilarna står ute": ["bilen"],
    "Asun Helsingin talossa": ["talo"],
    "Mieszkam w Warszawie": ["Warszawa"],
    "Kitapları evlerde bıraktım": ["kitap", "ev"],
    "Saya membaca koran": ["baca"],
    "Я живу в Москве с новой собакой": ["Москва", "собаки", "новый"],
    "Μου αρέσει ο καφές": ["καφέ", "ΚΑΦΕ"],
    "मुझे किताबें पसंद हैं": ["किताब"],
    "أحب القهوة السوداء": ["قهوة", "بالقهوة", "والقهوة"],
    "ذهبت للمدرسة وبالسيارات": ["مدرسة", "المدرسة", "سيارة", "سيارات"],
    "אני גר בירושלים": ["ירושלים", "לירושלים"],
    "וכשהכלב רץ לַיָּם": ["כלב", "הכלב", "ים"],
    "The guests said that it was в Казани": ["Казань"],
}


def found(rt, query):
    return [hit.text for hit in rt.memory.search(query, scope="ann")]


def test_a_word_is_found_in_its_other_forms_and_behind_its_prefixes(rt):
    for text in QUERIES:
        rt.memory.add(text, scope="ann")
    expected = {query: [text] for text, queries in QUERIES.items() for query in queries}
    assert {query: found(rt, query) for query in expected} == expected


def test_the_word_itself_ranks_above_one_that_shares_its_stem(rt):
    for text in ("Живу в Москве", "Люблю я Москву", "ישנתי במלון", "קניתי בלון"):
        rt.memory.add(text, scope="ann")
    assert found(rt, "Москве") == ["Живу в Москве", "Люблю я Москву"]
    assert found(rt, "מלון")[0] == "ישנתי במלון"


def test_english_is_not_stemmed_as_another_language(rt):
    rt.memory.add("She is the best at the piano", scope="ann")
    assert found(rt, "piani") == []


@pytest.mark.parametrize("route", ["opened", "migrated"])
@pytest.mark.parametrize("number", FORMATS)
def test_the_items_of_an_earlier_format_are_indexed_again(cli, tmp_path, request, monkeypatch, number, route):
    monkeypatch.setattr(searcher, "_REINDEXED_PER_WRITE", 1)
    store = old = unpacked(number, tmp_path / "old")
    with closing(sqlite3.connect(old)) as db, db:
        for key, text in [(2**40 + 8, "Я живу в Москве"), (2**41 + 8, "אני גר בירושלים")]:
            db.execute(
                """INSERT INTO memories (key, id, scope, kind, at, weight, text, terms)
                   VALUES (?, ?, ?, 'fact', 0, 1, ?, 'abc')""",
                (key, f"mem_{key}", "\nann\n", text),
            )
            db.execute("INSERT INTO memory_terms (rowid, terms) VALUES (?, 'abc')", (key,))
    if route == "migrated":
        store = request.getfixturevalue("ordinary_store")
        assert cli("migrate", store, "--store", old).code == 0
    with Runtime(store, drive="none") as rt:
        before = rt.memory.list()
        assert found(rt, "Москва") == ["Я живу в Москве"] and found(rt, "ירושלים") == ["אני גר בירושלים"]
        assert rt.memory.list() == before
        rt.memory.forget(rt.memory.search("Москва", scope="ann")[0])
        assert found(rt, "Москва") == []
    if route == "opened":
        with closing(sqlite3.connect(old)) as db:
            db.execute("INSERT INTO memory_terms (memory_terms, rank) VALUES ('integrity-check', 1)")
