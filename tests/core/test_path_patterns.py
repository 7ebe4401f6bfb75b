"""The three kinds of pattern differ only where the manual says that they do."""

import pytest

from backstay.core.paths import Glob, matches_target, matches_wildcard, target_prefix


def test_a_star_crosses_folders_in_a_wildcard_but_not_in_a_glob():
    assert matches_wildcard("src/deep/a.py", "src/*.py")
    assert not Glob("src/*.py").matches("src/deep/a.py")
    assert Glob("src/**/*.py").matches("src/deep/a.py")


def test_every_kind_of_pattern_matches_its_own_text():
    name = "app/[id].tsx"
    assert matches_wildcard(name, name)
    assert matches_target(name, name)
    assert Glob(name).matches(name)


@pytest.mark.parametrize("pattern", ["src", "src/", "src/a.py", "s?c/*", "*.py", "src/[ab].py"])
def test_a_matching_target_starts_with_the_prefix_of_the_pattern(pattern):
    assert matches_target("src/a.py", pattern)
    assert "src/a.py".startswith(target_prefix(pattern))


def test_a_folder_does_not_match_a_sibling_with_a_longer_name():
    assert not matches_target("src2/a.py", "src")
