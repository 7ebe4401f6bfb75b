"""Whatever a release offers is a promise, so it changes only on purpose, and only by growing."""

import re

import backstay
from backstay.core import errors
from tests import surface
from tests.components import ROOT


def test_the_exports_flags_and_routes_are_those_of_the_snapshot():
    """After adding to them, run `python -m tests.surface`. Its diff must take nothing away."""
    assert surface.snapshot().splitlines() == surface.SNAPSHOT.read_text("utf-8").splitlines()


def test_the_reference_is_up_to_date():
    assert surface.reference().splitlines() == surface.REFERENCE.read_text("utf-8").splitlines()


def test_the_blocking_runtime_has_every_method_of_the_async_one():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    blocking, asynchronous = backstay.Runtime(), backstay.AsyncRuntime()
    assert public(blocking) == public(asynchronous)
    for facet in surface.FACETS:
        assert public(getattr(blocking, facet)) == public(getattr(asynchronous, facet))


def test_the_docs_name_every_command_and_flag():
    pages = [page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md")]
    common = dict(surface.commands())["backstay"]
    for words, given in surface.commands():
        name = words.split()[min(1, words.count(" "))]
        text = "".join(page for page in pages if re.search(rf"(`|backstay ){name}\b", page))
        wanted = [words.split()[-1], *(each for each in given if each[0] == "-" and each not in common)]
        assert [each for each in wanted if not re.search(rf"{each}(?![\w-])", text)] == [], words


def test_every_error_is_exported_and_descends_from_one_base():
    kinds = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]
    assert all(issubclass(kind, backstay.BackstayError) for kind in kinds)
    assert {kind.__name__ for kind in kinds} <= set(backstay.__all__)
