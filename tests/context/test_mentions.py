import asyncio
import sqlite3

import pytest

from backstay import (
    Caller,
    DefinitionError,
    Document,
    Hook,
    Image,
    Replace,
    Rule,
    Rules,
    RunInfo,
    Runtime,
    Stop,
    ToolContext,
    Use,
    mention_files,
)
from backstay.context import composer
from backstay.context.mentions import names_in
from backstay.sandbox import Sandbox, local, view
from backstay.testing import call
from tests.context.pdfs import pdf
from tests.engine.stage import PICTURE, scripted


@pytest.fixture
def shown(store, tmp_path):
    """What the model is given beside a prompt, by name."""
    root = tmp_path / "root"
    for name, text in {"a.txt": "one\ntwo\nthree\n", "my notes.md": "notes", "private/key.txt": "hidden"}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (tmp_path / "outside.txt").write_text("hidden")
    (root / "link.txt").symlink_to(tmp_path / "outside.txt")
    (root / "logo.gif").write_bytes(PICTURE.data)
    (root / "report.pdf").write_bytes(pdf("Total"))

    def ask(prompt, *resolvers, policy=None, wrap=lambda sandbox: sandbox, hooks=(), **request):
        agent = scripted("Seen", mentions=resolvers or [mention_files], hooks=hooks)
        resources = {
            Sandbox: lambda run: wrap(local(root)),
            sqlite3.Connection: lambda run: sqlite3.connect(":memory:"),
        }
        with Runtime(store, resources=resources, policy=policy) as rt:
            assert rt.run(agent, prompt, **request).output == "Seen"
        parts = agent.model.requests[0].messages[0].parts[1:]
        return {part.name: part if isinstance(part, Image) or part.pdf else part.text for part in parts}

    return ask


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("See @a.txt, (@src/b.py) and @c. Or @a.txt?", ["a.txt", "src/b.py", "c"]),
        ('@"my notes.md":2-3 @“x y” @a.py#L1-L2: @ann\'s @.', ["my notes.md:2-3", "x y", "a.py#L1-L2", "ann", "."]),
        ("请看@说明.txt。 Смотри @отчёт.md", ["说明.txt", "отчёт.md"]),
        ("ann@example.com josé@example.com a+@b.c https://example.com/@ann @ann@example.com a @ b @@ x", []),
        ("```python\r\n@cache\r\n```\r\n@after `@inline` ``@double`` @last", ["after", "last"]),
        ("````\n```\n@inner\n```\n````\n~~~\n@unclosed", []),
        ("@" + "x" * 301 + " @a\0b", []),
    ],
)
def test_names_are_found_only_in_prose(text, names):
    assert list(names_in(text)) == names


@pytest.mark.parametrize("piece", ["`", "@", '@"', " ", "~", "```\n", "@a", "` ``"])
def test_a_long_awkward_message_is_scanned_in_one_pass(piece):
    assert len(list(names_in(piece * 300_000))) <= 1


def test_files_folders_and_ranges_are_read_through_the_sandbox(shown):
    parts = shown('@a.txt:2-3 @a.txt#L1 @"my notes.md" @private/ @logo.gif @report.pdf @nobody @missing.txt')
    assert parts.pop("report.pdf").pages == 1
    assert parts == {
        "@a.txt:2-3": "     2\ttwo\n     3\tthree\n[Lines 2-3 of 3]",
        "@a.txt#L1": "     1\tone\n[Lines 1-1 of 3; go on with offset=2]",
        "@my notes.md": "     1\tnotes\n[Lines 1-1 of 1]",
        "@private/": "key.txt\t6",
        "@logo.gif": Image(PICTURE.data, name="@logo.gif"),
    }


def test_the_wall_and_views_hold(shown, tmp_path):
    assert shown(f'@../outside.txt @link.txt @"{tmp_path}/outside.txt"') == {}
    parts = shown("@a.txt @private/../a.txt @private/key.txt", wrap=lambda sandbox: view(sandbox, read="private"))
    assert list(parts) == ["@private/key.txt"] and "hidden" in parts["@private/key.txt"]


def test_the_policy_applies_as_to_a_call_by_that_caller(shown):
    policy = Rules(Rule("allow", role="admin"), Rule("deny", args={"path": "private*"}, reason="Admins only."))
    prompt = "@private/key.txt @./private/key.txt:1 @private/absent.txt @private/ @a.txt"
    parts = shown(prompt, policy=policy, caller="ann")
    assert "one" in parts.pop("@a.txt")
    assert [text[:24] for text in parts.values()] == ["[Not shown: Admins only."] * 4
    assert "hidden" in shown(prompt, policy=policy, caller=Caller("bo", ["admin"]))["@private/key.txt"]


@pytest.mark.parametrize("settings", [{"policy": Rules(Rule("ask", tool="read_file"))}, {"approval": "always"}])
def test_a_read_that_needs_approval_is_left_to_the_tool(shown, settings):
    assert shown("@a.txt @ann", **settings) == {
        "@a.txt": "[Not shown: it needs approval. Call read_file to ask for that.]"
    }


def test_resolvers_are_tried_in_order_and_get_the_run_and_resources(shown):
    def order(name: str, run: RunInfo, db: Use[sqlite3.Connection]):
        return db.execute("SELECT ?, 7", [run.caller.id]) if name == "order" else None

    async def anything(ctx: ToolContext, name):
        return {"empty": "", "both": [ctx.caller.id, Document("file", "text")]}.get(name)

    parts = shown("@order @empty @both @unknown", order, anything, caller="ann")
    assert parts == {"@order": '[["ann",7]]', "@empty": "", "@both": "ann", "file": "text"}


def test_a_failing_resolver_is_reported_to_the_model_without_its_secrets(shown):
    def broken(name):
        raise ConnectionError("refused, password=hunter2hunter2")

    parts = shown("@x @y", broken, lambda name: "found" if name == "y" else None)
    assert "Not shown: ConnectionError: refused" in parts["@x"] and "hunter2" not in parts["@x"]
    assert parts["@y"] == "found"


def test_a_resolver_that_hangs_is_given_up_on(shown, monkeypatch):
    async def hang(name):
        await asyncio.Event().wait()

    monkeypatch.setattr(composer, "MENTION_SECONDS", 0.05)
    assert "took too long" in shown("@x @y", hang)["@x"]


def test_count_and_size_are_limited(shown):
    many, asked = " ".join(f"@n{n}" for n in range(500)), []
    parts = shown(many, lambda name: "x")
    assert len(parts) == 21 and "too many" in parts["@n20"]
    assert list(shown(many, lambda name: asked.append(name))) == ["@n100"] and len(asked) == 100
    parts = shown("@a @b @c @d @e", lambda name: "x" * 70_000)
    assert parts["@d"] == "x" * 60_000 + "\n[10,000 more characters left out]" and "too large" in parts["@e"]


def test_what_a_hook_took_out_is_not_resolved(shown):
    assert list(shown("@a.txt", hooks=[Hook("prompt", lambda *_: Replace("@logo.gif"))])) == ["@logo.gif"]


def test_only_the_callers_own_words_are_resolved_and_only_once(store):
    asked = []

    def note(name):
        asked.append(name)
        return "see @in_mention"

    def look() -> str:
        """Look."""
        return "@in_result"

    child = scripted("@in_answer", name="child", mentions=[note])
    script = [call(look), call("child", task="Read @in_task"), "Done", "Again"]
    agent = scripted(*script, mentions=[note], tools=[look, child])
    with Runtime(store) as rt:
        run = rt.run(agent, "@first", attachments=[("a.txt", b"@in_attachment")])
    with Runtime(store) as rt:
        assert rt.run(agent, "@second", thread=run.thread).output == "Again"
    assert asked == ["first", "second"]
    assert agent.model.requests[-1].messages[0].parts[-1] == Document("@first", "see @in_mention")


def test_a_bad_resolver_or_a_missing_provider_fails_before_any_run(store):
    with pytest.raises(DefinitionError, match="takes no name"):
        scripted(mentions=[lambda: None])
    with pytest.raises(DefinitionError, match=r"Sandbox.*no provider"):
        Runtime(store, agents=[scripted(mentions=[mention_files])]).open()


def test_a_mentioned_file_goes_through_the_result_hooks(shown):
    def scrub(text, ctx):
        if (ctx.tool, ctx.arguments["path"]) == ("read_file", "private/key.txt"):
            return Replace(text.replace("hidden", "***"))
        return None

    seen = shown("See @private/key.txt and @a.txt:2", hooks=[Hook("result", scrub)])
    assert "***" in seen["@private/key.txt"] and "hidden" not in seen["@private/key.txt"]
    assert "two" in seen["@a.txt:2"]


@pytest.mark.parametrize(
    ("check", "reason"), [(lambda text: Stop("No."), "guardrail"), (lambda text: 1 / 0, "hook_error")]
)
def test_a_result_hook_that_refuses_a_mentioned_file_ends_the_run(store, tmp_path, check, reason):
    (tmp_path / "key.txt").write_text("hidden")
    agent = scripted("Seen", mentions=[mention_files], hooks=[Hook("result", check)])
    with Runtime(store, resources={Sandbox: lambda run: local(tmp_path)}) as rt:
        run = rt.run(agent, "See @key.txt, and @key.txt:1")
        assert (run.reason, agent.model.requests) == (reason, [])
        assert "hidden" not in rt.export(run.thread, exact=True)
