"""The limits on what a runtime is given, and the checks and ids that it uses, for programs that take input early."""

from backstay.core.budget import DEFAULT_STEPS, check_amount
from backstay.core.names import check_name, new_id
from backstay.engine.inputs import MAX_ATTACHMENTS, MAX_TEXT, text, whole_number
from backstay.engine.titles import cleaned as check_title
from backstay.engine.views import root_of
from backstay.memory.service import MAX_HITS
from backstay.users.service import SESSION_SECONDS

__all__ = [
    "DEFAULT_STEPS",
    "MAX_ATTACHMENTS",
    "MAX_HITS",
    "MAX_TEXT",
    "SESSION_SECONDS",
    "check_amount",
    "check_name",
    "check_title",
    "new_id",
    "root_of",
    "text",
    "whole_number",
]
