"""The rules of docs/architecture.md that `lint-imports` does not check. Each check is also shown to fail."""

import ast
import collections
import graphlib
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import backstay
from tests.components import ROOT
from tests.public_names import MODULES

SOURCE = Path(backstay.__file__).parent
# These are public, though they start with an underscore.
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}


def parsed(sources):
    return {f"backstay.{name}".removesuffix(".__init__"): ast.parse(text) for name, text in sources.items()}


@pytest.fixture(scope="module")
def modules():
    paths = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    return parsed({name: path.read_text("utf-8") for name, path in paths.items()})


def package_of(module):
    return ".".join(module.split(".")[:2])


def imports_of(tree, modules):
    """Yield each module of Backstay that is imported anywhere in a file, with the name taken from it or None."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom) and node.module in modules:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield (submodule, None) if submodule in modules else (node.module, alias.name)


def import_circle(modules):
    graph = {name: {module for module, _ in imports_of(tree, modules)} for name, tree in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def is_own(attribute):
    """A subclass may use what its base class keeps."""
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def private_reads(modules):
    """Return the uses of a private name that only another package defines."""
    owners = collections.defaultdict(set)
    for name, tree in modules.items():
        for defined in defined_in(tree):
            owners[defined].add(package_of(name))
    found = []
    for name, tree in modules.items():
        for module, imported in imports_of(tree, modules):
            if imported and is_private(imported) and package_of(module) != package_of(name):
                found.append(f"{name}: {imported}")
        for node in ast.walk(tree):
            if not isinstance(node, ast.Attribute) or not is_private(node.attr) or is_own(node):
                continue
            if owners[node.attr] and package_of(name) not in owners[node.attr]:
                found.append(f"{name}: {node.attr}")
    return found


def repeated_class_names(modules):
    classes = (node for tree in modules.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return [name for name, count in collections.Counter(node.name for node in classes).items() if count > 1]


def internal_imports(package, modules):
    """Return what a package imports from the rest of Backstay that is not in the public API."""
    found = []
    for name, tree in modules.items():
        if package_of(name) != package:
            continue
        for module, imported in imports_of(tree, modules):
            if package_of(module) == package:
                continue
            if module not in MODULES or (imported and imported not in importlib.import_module(module).__all__):
                found.append(f"{name}: {module} {imported or ''}".strip())
    return found


def test_no_files_import_each_other_in_a_circle(modules):
    assert import_circle(modules) == []


def test_a_late_import_closes_a_circle():
    sources = {"a": "from backstay.b import x", "b": "def f():\n    from backstay import a", "__init__": ""}
    assert set(import_circle(parsed(sources))) == {"backstay.a", "backstay.b"}


def test_no_package_reads_the_private_names_of_another(modules):
    assert private_reads(modules) == []


def test_a_private_attribute_and_a_private_import_are_both_noticed():
    sources = {"a": "def _f(self):\n    self._x = 1", "b": "from backstay.a import _f\nthing._x\nos._exit"}
    assert private_reads(parsed(sources)) == ["backstay.b: _f", "backstay.b: _x"]


def test_no_class_name_is_defined_twice(modules):
    # The error that a workflow catches has the name of the event about the same call.
    assert repeated_class_names(modules) == ["CallFailed"]
    assert repeated_class_names(parsed({"a": "class Job: ...", "b": "class Job: ..."})) == ["Job"]


@pytest.mark.parametrize("package", ["backstay.cli", "backstay.server"])
def test_the_command_line_and_the_server_use_only_the_public_api(package, modules):
    assert internal_imports(package, modules) == []


def test_an_internal_module_and_an_unexported_name_are_both_noticed():
    sources = {"cli": "from backstay import Agent, log\nfrom backstay.loop import x", "loop": "", "__init__": ""}
    assert internal_imports("backstay.cli", parsed(sources)) == [
        "backstay.cli: backstay log",
        "backstay.cli: backstay.loop x",
    ]


def test_the_runtime_package_stays_small():
    assert sum(len(path.read_text("utf-8").splitlines()) for path in (SOURCE / "runtime").rglob("*.py")) < 1500


def test_the_feature_on_the_architecture_page_takes_one_package_and_one_line(tmp_path):
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    blocks = dict(re.findall(r'^```\w+ title="(.*?)"\n(.*?)^```', page, re.DOTALL | re.MULTILINE))
    copy = shutil.copytree(SOURCE, tmp_path / "backstay")
    (copy / "bookmarks").mkdir()
    (copy / "bookmarks/__init__.py").touch()
    (copy / "bookmarks/feature.py").write_text(blocks["src/backstay/bookmarks/feature.py"], "utf-8")
    features = copy / "runtime/features.py"
    before, end, after = features.read_text("utf-8").rpartition(':FEATURE",\n')
    features.write_text(before + end + blocks["src/backstay/runtime/features.py"] + after, "utf-8")

    def run(program):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    run(blocks["try_bookmarks.py"])
    # A process that never imports the feature by name still reads its entries.
    assert '"bookmarked"' in run("from backstay import Runtime; print(Runtime('agents.db').export('notes'))")
