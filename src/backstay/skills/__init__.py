"""Skills in the Agent Skills format: folders with a `SKILL.md`, which a model loads when it needs them.

`format` and `allowed` are pure. `discovery` reads folders, and `toolset` brings skills to a run. Nothing here changes a
skill: that is `learning`'s job.
"""

from typing import TYPE_CHECKING

from backstay.core.lazy import lazy_exports

if TYPE_CHECKING:
    from backstay.skills.discovery import find
    from backstay.skills.format import Skill
    from backstay.skills.toolset import Skills
else:
    __getattr__ = lazy_exports(__name__, {"Skill": ".format", "Skills": ".toolset", "find": ".discovery"})

__all__ = ["Skill", "Skills", "find"]
