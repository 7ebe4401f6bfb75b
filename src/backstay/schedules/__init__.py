"""Schedules, which start runs at set times."""

from typing import TYPE_CHECKING

from backstay.core.lazy import lazy_exports

if TYPE_CHECKING:
    from backstay.schedules.service import Schedule
else:
    __getattr__ = lazy_exports(__name__, {"Schedule": ".service"})

__all__ = ["Schedule"]
