"""Uploads as a feature: they are erased with their caller."""

from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.uploads.service import erase_uploads


def register(engine: Engine) -> None:
    engine.extensions.erase_hooks.append(erase_uploads)


FEATURE = Feature(register)
