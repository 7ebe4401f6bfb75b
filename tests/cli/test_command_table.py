import subprocess
import sys

import pytest

from backstay.cli.command_table import COMMAND_SETS
from backstay.cli.commands import runs
from backstay.cli.program import program


def test_each_name_is_paired_with_the_function_of_that_name():
    for command_set in COMMAND_SETS:
        assert tuple(each.__name__.rstrip("_") for each in command_set.load()) == command_set.names


def test_a_command_whose_function_is_gone_fails_loudly(monkeypatch):
    monkeypatch.delattr(runs, "usage")
    with pytest.raises(AttributeError, match="usage"):
        program("runs")


def test_the_schema_is_not_loaded_where_there_is_no_settings_file():
    code = (
        "import pathlib, sys; from backstay.cli.config import settings; "
        "settings.load(pathlib.Path.cwd()); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "backstay.cli.config.settings" in loaded and "backstay.cli.config.schema" not in loaded
