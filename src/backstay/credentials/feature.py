"""Credentials as a feature: a run's toolsets can reach them, and they are erased with their caller."""

from backstay.core.caller import RunInfo
from backstay.credentials.vault import Vault, erase_credentials
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature


def register(engine: Engine) -> None:
    async def provide(run: RunInfo) -> Vault:
        return Vault(engine.store)

    engine.extensions.resources[Vault] = provide
    engine.extensions.erase_hooks.append(erase_credentials)


FEATURE = Feature(register)
