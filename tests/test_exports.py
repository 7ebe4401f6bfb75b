"""Whatever a release offers is a promise, so it changes only on purpose, and only by growing."""

import re
import sys

import pytest

import backstay
from backstay.core import errors
from tests import api_reference, public_names, surface
from tests.components import ROOT

SAMPLE_API = """
import dataclasses, enum

__all__ = ["BARE", "Child", "Colour", "DOCUMENTED", "Parent", "function"]
BARE = (1, 2)
DOCUMENTED = (3, 4)
"A constant."

def function(): ...

class Parent:
    "A class."
    def work(self):
        "A method."

@dataclasses.dataclass
class Child(Parent):
    secret: int = dataclasses.field(repr=False)
    hidden: int = dataclasses.field(repr=False, compare=False)
    def internal(self):
        ":meta private:"
    def work(self): ...
    @property
    def size(self): ...

class Colour(enum.Enum):
    RED = 1
    BLUE = 2
    "A member."
"""


@pytest.mark.long
def test_the_exports_flags_and_routes_are_those_of_the_snapshot():
    """After adding to them, run `python -m tests.surface`. Its diff must take nothing away."""
    assert surface.snapshot().splitlines() == surface.SNAPSHOT.read_text("utf-8").splitlines()


def test_the_reference_is_up_to_date():
    """Run `python -m tests.surface` after changing a public signature or docstring."""
    written = {page.name: page.read_text("utf-8") for page in api_reference.FOLDER.iterdir()}
    assert api_reference.pages() == written


def undocumented(names):
    return [each.name for public in names for each in (public, *public.members) if not each.doc]


@pytest.mark.parametrize("module", public_names.MODULES)
def test_every_public_name_has_a_docstring_of_its_own(module):
    """The docstring of a constant or an enum member is a string on the line after its assignment."""
    assert undocumented(public_names.exports(module)) == []


@pytest.mark.parametrize("service", public_names.SERVICES)
def test_every_method_of_a_service_has_a_docstring_of_its_own(service):
    assert undocumented(public_names.service_members(service)) == []


@pytest.fixture
def sample_api(tmp_path, monkeypatch):
    """The name of a small module that can be imported."""
    (tmp_path / "sample_api.py").write_text(SAMPLE_API)
    monkeypatch.syspath_prepend(tmp_path)
    yield "sample_api"
    del sys.modules["sample_api"]


def test_hidden_fields_and_private_methods_are_not_public(sample_api):
    lines = [line for line in surface.exports(sample_api) if line.startswith("Child")]
    assert lines == ["Child(secret)", "Child.size", "Child.work()"]


def test_an_inherited_or_generated_docstring_does_not_count(sample_api):
    assert undocumented(public_names.exports(sample_api)) == [
        "BARE",
        "Child",
        "Child.size",
        "Child.work",
        "Colour",
        "Colour.RED",
        "function",
    ]


def test_the_blocking_runtime_has_every_method_of_the_async_one():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    blocking, asynchronous = backstay.Runtime(), backstay.AsyncRuntime()
    assert public(blocking) == public(asynchronous) | {"asynchronous", "submit"}  # they lead to its event loop
    for service in public_names.SERVICES:
        assert public(getattr(blocking, service)) == public(getattr(asynchronous, service))


def test_the_docs_name_every_command_and_flag():
    pages = [page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md")]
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
