"""Outcomes of runs, the evidence in them, the edits of skills that it suggests, and the comparison that judges those.

Nothing here drives a run: `runtime` does that.
"""

from backstay.learning.settings import Learning
from backstay.learning.views import Evidence, Outcome, Proposal, Report, SkillInfo, Version

__all__ = ["Evidence", "Learning", "Outcome", "Proposal", "Report", "SkillInfo", "Version"]
