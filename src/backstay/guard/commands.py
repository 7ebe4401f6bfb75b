"""Tells one simple POSIX shell command from anything more. What is not understood does not count as simple."""

import re
import sys

MAX_COMMAND = 100_000
END = " $"

_PIECE = r"""(?x)
    (?P<gap> [ \t]+ )
  | ' (?P<single> [^']*+ ) '
  | " (?P<double> (?: [^"\\$`] | \\. )*+ ) "
  | \\ (?P<escaped> . )
  | (?P<bare> [^ \t\n'"\\$`;&|<>()]+ )
"""
# What these do depends on the shell or hides from a reader, so they are refused inside quotes too.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"
# On Windows a command may run in cmd.exe, where these act even after a backslash or in single quotes.
_SPECIAL_TO_CMD = r"[&|<>^%\n]"
_KEYWORD = r"!|case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while|\]\]|\}"
# Put before each character that the shell would expand, so that `rm *` and `rm '*'` have different words.
_EXPANDS = "\0"


def is_simple(command: str) -> bool:
    """Return whether the command is one program with its arguments.

    It may have no operator, redirection, substitution, assignment or comment.
    """
    return bool(_words(command))


def starts_with(command: str, prefix: str) -> bool:
    """Return whether both are simple, and the command's words begin with all the words of the prefix.

    A prefix that ends with `END` admits no further words.
    """
    wanted = _words(prefix.removesuffix(END))
    if prefix.endswith(END):
        return bool(wanted) and _words(command) == wanted
    return bool(wanted) and _words(command)[: len(wanted)] == wanted


def _words(command: object) -> list[str]:
    """Return the command's words without their quotes, or an empty list if it is not simple."""
    if not isinstance(command, str) or len(command) > MAX_COMMAND or re.search(_CONTROL, command):
        return []
    if sys.platform == "win32" and re.search(_SPECIAL_TO_CMD, command.strip()):
        return []
    command = command.lstrip(" \t\n")
    next_piece = re.compile(_PIECE).match
    words: list[list[str]] = []
    at = 0
    end = len(command.rstrip(" \t\n"))
    between_words = True
    while at < end:
        piece = next_piece(command, at)
        if piece is None or (between_words and command[at] == "#"):
            return []
        at, kind = piece.end(), str(piece.lastgroup)
        if kind != "gap":
            if between_words:
                words.append([])
            words[-1].append(_unquoted(kind, piece[kind]))
        between_words = kind == "gap"
    joined = ["".join(word) for word in words]
    return joined if joined and _names_a_program(joined[0]) else []


def _unquoted(kind: str, text: str) -> str:
    if kind == "double":
        return re.sub(r'\\([$`"\\])', r"\1", text)
    return re.sub(r"(?=[*?\[{~])", _EXPANDS, text) if kind == "bare" else text


def _names_a_program(word: str) -> bool:
    word = word.removeprefix(_EXPANDS + "~")
    return bool(word) and "=" not in word and _EXPANDS not in word and not re.fullmatch(_KEYWORD, word)
