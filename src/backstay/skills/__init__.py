"""Skills in the Agent Skills format: folders with a `SKILL.md`, which a model loads when it needs them.

`format` and `allowed` are pure. `finding` reads folders, and `toolset` brings skills to a run. Nothing here changes a
skill: that is `learning`'s job.
"""

from backstay.skills.format import Skill
from backstay.skills.toolset import Skills

__all__ = ["Skill", "Skills"]
