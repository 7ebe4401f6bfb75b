import pytest

from backstay.server.markup import LANGUAGES, MAX_DEPTH, MAX_HIGHLIGHTED, Element, Markup
from backstay.server.rendering import MAX_CHARACTERS


def outline(node):
    if isinstance(node, str):
        return node
    attributes = "".join(f" {name}={value}" for name, value in node.attributes.items() if name != "line")
    return f"<{node.tag}{attributes}>{''.join(map(outline, node.children))}</>"


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node.children))


def depth_of(node):
    return 0 if isinstance(node, str) else 1 + max(map(depth_of, node.children), default=0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[a [b [c]]](https://example.com/x_(y))", "<p><a href=https://example.com/x_(y)>a [b [c]]</></>"),
        ("- one\ngoes on\n- two", "<ul><li>one<br></>goes on</><li>two</></>"),
        ("3. a\n\n   more\n4. [x] b", "<ol start=3><li><p>a</><p>more</></><li><p>☑ b</></></>"),
        ("Tom &amp; Jerry &copy; &#35; `&amp;`", "<p>Tom & Jerry © # <code>&amp;</></>"),
        ("[a][b]\n\n[b]: https://example.com", "<p><a href=https://example.com>a</></>"),
        (
            "setup.py (https://example.com/a_b).",
            "<p>setup.py (<a href=https://example.com/a_b>https://example.com/a_b</>).</>",
        ),
        ("<b>x</b> ~~y~~", "<p><b>x</b> <s>y</></>"),
        ("|a|\n|-:|", "<table><thead><tr><th align=right>a</></></></>"),
        ("```py\nif x: # y", "<pre language=py><span kind=keyword>if</> x: <span kind=comment># y</></>"),
    ],
)
def test_markdown_becomes_a_tree(text, expected):
    assert "".join(map(outline, Markup().markdown(text))) == expected


def test_each_block_has_its_first_line():
    blocks = Markup().markdown("# a\r\n\r\nb\rc\n\n---\n")
    assert [(each.tag, each.attributes["line"]) for each in blocks] == [("h1", 0), ("p", 2), ("hr", 5)]


@pytest.mark.parametrize("mark", ["> ", "- ", "1. ", "[", "![", "*", "**a ", "`", "_a ", "|"])
def test_deep_and_unclosed_markdown_keeps_its_text_within_a_bounded_depth(mark):
    for times in (MAX_DEPTH // 2, MAX_DEPTH, 600):
        whole = Element("", Markup().markdown(f"x\n\n{mark * times}x` the end{mark.strip() * times}"))
        assert "the end" in text_of(whole)
        assert depth_of(whole) < 3 * MAX_DEPTH


@pytest.mark.parametrize("text", ["", "\n\nif 'a' 1 # b\n\n", "a\r\nb", '\ufeff\t"open', "1\n" * MAX_HIGHLIGHTED])
def test_highlighting_never_changes_the_text(text):
    for language in (*LANGUAGES, "unknown", ""):
        assert text_of(Markup().code(text, language)) == text


async def test_the_route_takes_markdown_and_code_up_to_its_limit(ann):
    texts = [{"text": "*a*"}, {"text": "1", "language": "json"}]
    (paragraph,), (code,) = await ann.ok("POST /markup", {"texts": texts})
    assert paragraph["children"] == [{"tag": "em", "children": ["a"], "attributes": {}}]
    assert code["children"] == [{"tag": "span", "children": ["1"], "attributes": {"kind": "number"}}]
    too_long = {"texts": [{"text": "a" * MAX_CHARACTERS}, {"text": "a"}]}
    assert await ann.refused("POST /markup", too_long) == (422, "InvalidInput")
