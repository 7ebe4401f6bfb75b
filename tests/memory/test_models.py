"""Search with embeddings, local and remote, and with a reranker."""

import importlib.util
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from backstay import AsyncRuntime, BadKey, DefinitionError, Memory, Model, ModelError, Scope, Search
from tests.components import missing
from tests.engine.stage import parrot
from tests.models.server import Server, error
from tests.postgres import sqlite_only

MINILM = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import hf_hub_download

    if not importlib.util.find_spec("onnxruntime"):
        missing("onnxruntime is not installed")
    try:
        return Path([hf_hub_download(MINILM, name) for name in ("onnx/model.onnx", "tokenizer.json")][1]).parent
    except OSError as problem:
        missing(f"{MINILM} cannot be downloaded: {problem}")


@pytest.mark.parametrize("by_name", [True, False])
@sqlite_only
def test_a_local_model_finds_by_meaning_what_was_added_without_it(runtime, store, folder, by_name):
    plain, rt = runtime(), runtime(search=Search(embeddings=MINILM if by_name else folder))
    texts = ["I adopted a puppy", "The invoice is overdue", "We flew to Lisbon", "word " * 5000]
    ids = [plain.memory.add(text, scope="ann") for text in texts]
    plain.memory.add("My dog is a dog", scope="bob")
    assert plain.memory.search("dog", scope="ann") == []
    queries = ["dog", "unpaid bill", "Portugal trip"]
    assert [rt.memory.search(query, scope="ann")[0].id for query in queries] == ids[:3]
    with closing(sqlite3.connect(store)) as db:
        (vector,) = db.execute("SELECT vector FROM memories WHERE id = ?", ids[:1]).fetchone()
    rt.memory.forget(ids[0])
    assert {hit.id for hit in rt.memory.search("dog", scope="ann")} <= set(ids[1:])
    assert vector[:64] not in store.read_bytes()


def test_a_model_that_cannot_load_is_an_error_for_the_host_and_leaves_a_run_its_words(runtime, tmp_path, caplog):
    if not importlib.util.find_spec("onnxruntime"):
        missing("onnxruntime is not installed")
    rt = runtime(search=Search(embeddings=tmp_path))
    rt.memory.add("Ann drinks oolong", scope=Scope(agent="parrot"))
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        rt.memory.search("drinks", scope=Scope(agent="parrot"))
    run = rt.run(parrot(memory=Memory()), "drinks")
    assert "oolong" in rt.messages(run.thread)[0].parts[-1].text
    assert "words alone" in caplog.text


def vectors(*rows):
    return json.dumps({"data": [{"index": at, "embedding": row} for at, row in enumerate(rows)][::-1]})


def remote(server):
    return Search(embeddings=Model("openai:small", base_url=f"{server.url}/v1", api_key="sk-very-secret", retries=1))


async def test_an_endpoint_is_asked_once_for_each_item_and_again_after_a_passing_failure(store):
    answers = error(503, "Busy", {"retry-after": "0.01"}), vectors([0, 5], [3, 0]), vectors([1, 0.1]), vectors([0, 1])
    async with Server(*answers) as server, AsyncRuntime(store, search=remote(server)) as rt:
        ids = [await rt.memory.add(text, scope="ann") for text in ("puppy", "invoice")]
        assert [(await rt.memory.search(query, scope="ann"))[0].id for query in ("dog", "bill")] == ids
    assert [seen.body["input"] for seen in server.requests[1:]] == [["invoice", "puppy"], ["dog"], ["bill"]]
    seen = server.requests[0]
    assert (seen.url, seen.body["model"]) == ("/v1/embeddings", "small")
    assert seen.headers["authorization"] == "Bearer sk-very-secret"


@pytest.mark.parametrize(
    ("answer", "kind"),
    [(error(401, "Bad key sk-very-secret"), BadKey), ("<html>", ModelError), (vectors(), ModelError)],
)
async def test_an_endpoints_failure_is_named_without_the_key(store, answer, kind):
    async with Server(answer) as server, AsyncRuntime(store, search=remote(server)) as rt:
        await rt.memory.add("puppy", scope="ann")
        with pytest.raises(kind, match="openai:small") as raised:
            await rt.memory.search("dog", scope="ann")
    assert "very-secret" not in str(raised.value)


def by_length(query, texts):
    return [len(text) for text in texts]


async def by_length_later(query, texts):
    return by_length(query, texts)


@pytest.mark.parametrize("rerank", [by_length, by_length_later])
def test_a_reranker_can_lift_a_hit_from_beyond_k(runtime, rerank):
    plain = runtime()
    for text in ("tea unforgettably", "tea pot", "tea cup"):
        plain.memory.add(text, scope="ann")
    assert [hit.text for hit in plain.memory.search("tea", scope="ann", k=1)] == ["tea cup"]
    hits = runtime(search=Search(rerank=rerank)).memory.search("tea", scope="ann", k=1)
    assert [hit.text for hit in hits] == ["tea unforgettably"]
    with pytest.raises(DefinitionError, match="number for each"):
        runtime(search=Search(rerank=lambda query, texts: [1])).memory.search("tea", scope="ann")


def test_bad_options_are_refused(runtime):
    for bad in [{"embeddings": True}, {"embeddings": ""}, {"rerank": "a name"}]:
        with pytest.raises(DefinitionError, match=next(iter(bad))):
            Search(**bad)
    with pytest.raises(DefinitionError, match="no embeddings"):
        runtime(search=Search(embeddings="anthropic:claude")).memory.search("tea", scope="ann")
