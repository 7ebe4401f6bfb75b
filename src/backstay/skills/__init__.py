"""Skills in the Agent Skills format: folders with a `SKILL.md`, which a model loads when it needs them.

`format` and `allowed` do no I/O. `discovery` reads folders, and `toolset` gives skills to a run. Only `learning`
changes a skill.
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
