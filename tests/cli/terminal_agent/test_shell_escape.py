import pytest

from backstay.cli.terminal_agent import shell_escape


@pytest.mark.parametrize(
    ("limit", "kept"),
    [
        (21, "KEY=abcdefghijk\nlast\n"),
        (20, "[earlier output left out]\nlast\n"),
        (5, "[earlier output left out]\nlast\n"),
    ],
)
def test_long_output_is_cut_between_lines_and_so_leaves_no_half_of_a_secret(monkeypatch, limit, kept):
    monkeypatch.setattr(shell_escape, "MAX_KEPT", limit)
    command = r"printf 'KEY=abcdefghijk\nlast\n'"
    assert shell_escape.run(command) == f"$ {command}\n{kept}[exit code 0]"


def test_the_end_of_one_very_long_line_is_kept():
    assert shell_escape.run("printf %020000d 7").endswith(f"left out]\n{'0' * 9000}7\n[exit code 0]")
