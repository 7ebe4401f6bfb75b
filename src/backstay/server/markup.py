"""Turns Markdown and code into trees of elements, from which a page builds its nodes. No HTML is made or passed on."""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name

MAX_DEPTH = 20
# For one request. A table's short rows are filled with cells, and a link's definition is repeated at each use, so a
# short text can come to millions of either. The texts that do not fit stay plain.
MAX_BLOCK_TOKENS = 200_000
MAX_LINK_CHARACTERS = 1_000_000
MAX_HIGHLIGHTED = 20_000
MAX_HIGHLIGHTED_LINE = 500
# The CPU seconds that one request may spend on highlighting. The code that is left stays plain.
HIGHLIGHT_SECONDS = 0.5
# Text comes from models, and a slow pattern would hold up the server. These lexers have been tried on odd input.
LANGUAGES = (
    *("bash", "c", "console", "cpp", "css", "docker", "go", "graphql", "html", "ini", "java", "javascript", "json"),
    *("jsx", "kotlin", "lua", "make", "php", "powershell", "python", "ruby", "rust", "scala", "sql", "swift", "toml"),
    *("tsx", "typescript", "xml", "yaml"),
)
_STYLES = (
    (kinds.Comment, "comment"),
    (kinds.Keyword, "keyword"),
    (kinds.Operator.Word, "keyword"),
    (kinds.String, "string"),
    (kinds.Number, "number"),
    (kinds.Name.Function, "name"),
    (kinds.Name.Class, "name"),
    (kinds.Name.Builtin, "name"),
    (kinds.Name.Tag, "name"),
)
_TASK_MARKS = {"[ ] ": "☐ ", "[x] ": "☑ ", "[X] ": "☑ "}


@dataclass
class Element:
    """A part of a text. `tag` is that of HTML, or "text" for a block that is too deep or too large to parse.

    A "pre" has a `language`, a "span" within it a `kind`, an "a" or an "img" an `href`, an "ol" a `start`, and a cell
    an `align`. A block at the top has the `line` at which it begins, counted from 0.
    """

    tag: str
    children: "list[Element | str]" = field(default_factory=list)
    attributes: dict[str, str | int] = field(default_factory=dict)


class _OutOfRoom(Exception):
    """A request's texts have come to too many tokens, or too long links."""


class Markup:
    """Parses the texts of one request, which share its limits. Use it on one thread."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + HIGHLIGHT_SECONDS
        self._tokens_left = MAX_BLOCK_TOKENS
        self._link_characters_left = MAX_LINK_CHARACTERS

    def markdown(self, text: str) -> list[Element]:
        """Return the blocks of CommonMark, with tables, strikethrough and bare links. HTML in it is text."""
        lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        try:
            parsed = self._parsed(text)
        except _OutOfRoom:
            return [Element("text", ["\n".join(lines)], {"line": 0})]
        blocks = []
        for tokens in _top_blocks(parsed):
            first, end = tokens[0].map or (0, 0)
            if any(token.level >= MAX_DEPTH - 1 for token in tokens):  # The parser leaves out what lies deeper.
                block = Element("text", ["\n".join(lines[first:end])])
            else:
                (block,) = (each for each in self._tree(tokens) if isinstance(each, Element))
            block.attributes["line"] = first
            blocks.append(block)
        return blocks

    def code(self, text: str, language: str) -> Element:
        """Return code as a "pre", whose parts add up to exactly this text."""
        return Element("pre", self._highlighted(text, language.lower()), {"language": language})

    def _parsed(self, text: str) -> list[Token]:
        def check_room(state: StateBlock, *_: object) -> bool:
            if len(state.tokens) > self._tokens_left:
                self._tokens_left = -1
                raise _OutOfRoom
            return False

        parser = _parser()
        parser.block.ruler.before("table", "room", check_room)  # It is the first rule, so each block begins with it.
        tokens = parser.parse(text)
        self._tokens_left -= len(tokens)
        inline = (child for token in tokens for child in token.children or ())
        self._link_characters_left -= sum(
            len(str(each.attrs.get("href") or each.attrs.get("src", ""))) for each in inline
        )
        if self._link_characters_left < 0:
            raise _OutOfRoom
        return tokens

    def _tree(self, tokens: Sequence[Token]) -> list[Element | str]:
        root = Element("")
        path = [root]
        for token in tokens:
            parent = path[-1]
            if token.nesting < 0:
                path.pop()
            elif token.nesting == 0:
                parent.children += self._leaves(token)
            elif token.hidden or len(path) > MAX_DEPTH:  # A tight list has hidden paragraphs.
                path.append(parent)
            else:
                path.append(Element(token.tag, attributes=_attributes(token)))
                parent.children.append(path[-1])
            if token.type == "list_item_close":
                _mark_task(parent)
        return root.children

    def _leaves(self, token: Token) -> list[Element | str]:
        match token.type:
            case "inline":
                return self._tree(token.children or ())
            case "fence" | "code_block":
                language = next(iter(token.info.split()), "")
                return [self.code(token.content.removesuffix("\n"), language)]
            case "code_inline":
                return [Element("code", [token.content])]
            case "image":
                return [Element("img", [token.content], {"href": str(token.attrs["src"])})]
            case "softbreak" | "hardbreak" | "hr":
                return [Element(token.tag)]
        return [token.content] if token.content else []

    def _highlighted(self, text: str, language: str) -> list[Element | str]:
        name = _names_by_alias().get(language)
        if name is None or len(text) > MAX_HIGHLIGHTED or max(map(len, text.split("\n"))) > MAX_HIGHLIGHTED_LINE:
            return [text]
        pieces: list[tuple[str, list[str]]] = []
        for kind, value in _lexer(name).get_tokens(text + "\n"):
            if time.thread_time() > self._deadline:
                return [text]
            style = _style(kind)
            if not pieces or pieces[-1][0] != style:
                pieces.append((style, []))
            pieces[-1][1].append(value)
        if "".join(value for _, values in pieces for value in values) != text + "\n":  # A lexer may tidy its input.
            return [text]
        pieces[-1] = (pieces[-1][0], ["".join(pieces[-1][1])[:-1]])
        joined = ((style, "".join(values)) for style, values in pieces)
        return [Element("span", [value], {"kind": style}) if style else value for style, value in joined if value]


def _top_blocks(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    start = 0
    for index, token in enumerate(tokens):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start : index + 1]
            start = index + 1


def _attributes(token: Token) -> dict[str, str | int]:
    found: dict[str, str | int] = {name: str(token.attrs[name]) for name in ("href", "start") if name in token.attrs}
    if style := token.attrs.get("style"):
        found["align"] = str(style).removeprefix("text-align:")
    return found


def _mark_task(item: Element) -> None:
    """Turn the brackets at the start of a list's item into a box."""
    first = item.children[0] if item.children else None
    if isinstance(first, Element) and first.tag == "p":
        _mark_task(first)
    elif isinstance(first, str) and first[:4] in _TASK_MARKS:
        item.children[0] = _TASK_MARKS[first[:4]] + first[4:]


def _parser() -> MarkdownIt:
    """Return a new parser. Its finder of links keeps state, so threads cannot share one."""
    parser = MarkdownIt("gfm-like", {"html": False, "maxNesting": MAX_DEPTH})
    assert parser.linkify
    parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # Otherwise "setup.py" would be a link.
    return parser


@functools.cache
def _names_by_alias() -> dict[str, str]:
    lexers = (aliases for _, aliases, _, _ in get_all_lexers(plugins=False) if set(aliases) & set(LANGUAGES))
    return {alias: aliases[0] for aliases in lexers for alias in aliases} | {"yml": "yaml"}


@functools.cache
def _lexer(name: str) -> Lexer:
    return get_lexer_by_name(name, stripnl=False, startinline=True)


@functools.cache
def _style(kind: tuple[str, ...]) -> str:
    return next((style for parent, style in _STYLES if kind[: len(parent)] == parent), "")
