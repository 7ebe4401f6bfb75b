"""Binds an approval to what its approver saw: the values of the arguments, and what the preview covered."""

import hashlib
import json

from backstay.core.defaults import plain_value
from backstay.core.tool import Tool
from backstay.journal import entries as e

# The digest of a preview that failed. No `BoundPreview` has it.
NO_PREVIEW = ""


def fingerprint(tool: Tool, arguments: str, pinned: str) -> str:
    """Return a hash of the values that the tool would get, or an empty string if the arguments are invalid.

    An argument that a validator makes anew each time is left out, because no approval could ever match it.
    """
    try:
        first = plain_value(tool.parameters.parse(arguments, pinned))
        second = plain_value(tool.parameters.parse(arguments, pinned))
    except ValueError:
        return ""
    stable = {name: value for name, value in first.items() if second.get(name) == value}
    return hashlib.sha256(json.dumps(stable, sort_keys=True).encode()).hexdigest()[:32]


def what_changed(asked: e.ApprovalRequested, decided: e.ApprovalResolved, current: e.ApprovalRequested) -> str | None:
    """Return why an approval does not cover the request as it would be made now, or None if it does."""
    is_edited = decided.arguments is not None
    approved = decided.fingerprint if is_edited else asked.fingerprint
    if approved:
        same_values = approved == current.fingerprint
    else:
        same_values = asked.shown(decided.arguments, decided.pinned) == current.shown()
    if not same_values:
        return "Asked again: the tool would get other values than those that were approved."
    if (asked.digest or None) == (current.digest or None):
        return None
    if not asked.fingerprint and current.preview and asked.preview.endswith(current.preview):
        return None  # The request was stored without a digest, so its text is all that can be compared.
    if is_edited:
        return "Asked again: with the edited arguments, the call covers something other than what the preview showed."
    return "Asked again: what this call covers has changed since the preview that was approved."
