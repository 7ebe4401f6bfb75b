"""Learning from runs: their outcomes, the evidence in them, proposed edits of skills, and versions of skills."""

from typing import TYPE_CHECKING

from backstay.core.lazy import lazy_exports

if TYPE_CHECKING:
    from backstay.learning.settings import Learning
    from backstay.learning.views import Evidence, Outcome, Proposal, Report, SkillInfo, Version
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "Learning": ".settings",
            "Evidence": ".views",
            "Outcome": ".views",
            "Proposal": ".views",
            "Report": ".views",
            "SkillInfo": ".views",
            "Version": ".views",
        },
    )

__all__ = ["Evidence", "Learning", "Outcome", "Proposal", "Report", "SkillInfo", "Version"]
