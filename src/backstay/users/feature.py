"""Users as a feature: an erased person loses their account."""

from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.users.service import erase_user


def register(engine: Engine) -> None:
    engine.extensions.erase_hooks.append(erase_user)


FEATURE = Feature(register)
