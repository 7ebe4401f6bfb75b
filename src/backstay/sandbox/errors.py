"""The errors of a sandbox. Both are tool errors, so a tool that does not catch one gives the model its message."""

from backstay.core.errors import ToolError

_MEANINGS = {
    "file_not_found": "does not exist. Find the right path with ls or glob.",
    "is_directory": "is a folder. Name a file in it.",
    "not_a_directory": "is, or lies under, something that is not a folder.",
    "not_a_file": "is a pipe, a socket or a device, not a regular file.",
    "permission_denied": "is read-only or out of reach.",
    "invalid_path": "leads out of the root, or through a loop of symbolic links. Use a path inside the root.",
}


class SandboxError(ToolError):
    """A sandbox operation failed. The message starts with `code`, such as `file_not_found`."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class SandboxUnavailable(SandboxError):
    """The backend cannot be used on this machine, or with these settings."""


def unavailable(detail: str) -> SandboxUnavailable:
    return SandboxUnavailable("unavailable", detail)


def path_error(code: str, path: str) -> SandboxError:
    return SandboxError(code, f"{path!r:.300} {_MEANINGS[code]}")
