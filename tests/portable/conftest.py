import sys

import pytest

from backstay.sandbox import Sandbox, local

collect_ignore = [] if sys.platform == "win32" else ["test_windows.py"]


@pytest.fixture(autouse=True)
def _own_user_folders(tmp_path, monkeypatch):
    """Windows and macOS keep a user's data and settings where the XDG variables do not say."""
    monkeypatch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(tmp_path / "user"))
    monkeypatch.setenv("HOME", str(tmp_path / "user"))


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "Prøject 目录").mkdir()
    return root


@pytest.fixture
def rt(runtime, root):
    return runtime(resources={Sandbox: lambda run: local(root)})
