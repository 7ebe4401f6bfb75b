"""Backstay's logger. It redacts secrets and escapes terminal control characters in every message."""

import logging

from backstay.core.redact import printable, redact


def _clean(record: logging.LogRecord) -> bool:
    record.msg = printable(redact(record.getMessage()))
    record.args = ()
    return True


log = logging.getLogger("backstay")
log.addFilter(_clean)
