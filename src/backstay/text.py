"""Functions for text that comes from users, models and tools, for programs that show or store it."""

from backstay.core.messages import storable
from backstay.core.names import nearest
from backstay.core.redact import printable, redact, redact_value
from backstay.core.text import text_of
from backstay.documents.conversion import markdown_of

__all__ = ["markdown_of", "nearest", "printable", "redact", "redact_value", "storable", "text_of"]
