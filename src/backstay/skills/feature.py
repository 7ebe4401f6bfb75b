"""Skills as a feature: it refuses a run that names a skill which its agent lacks."""

from backstay.core.agent import Agent
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.journal import entries as e


def register(engine: Engine) -> None:
    async def check_skill(agent: Agent, request: e.Submitted) -> e.Submitted:
        if request.skill is not None:
            from backstay.skills.toolset import require

            await require(agent, request.skill, request.caller.tenant, engine.store)
        return request

    engine.extensions.submit_hooks.append(check_skill)


FEATURE = Feature(register)
