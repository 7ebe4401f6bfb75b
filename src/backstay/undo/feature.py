"""Undo as a feature: it records what calls do to files, and drives the jobs that take actions back."""

import functools

import msgspec

from backstay.core.change import Change
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.undo.action_log import COMPENSATED
from backstay.undo.compensation import Compensator
from backstay.undo.context import drive_undo
from backstay.undo.entries import ReversalEnded, ReversalIntent, UndoRequested
from backstay.undo.extensions import ChangeKind, UndoExtensions
from backstay.undo.files import FileHistory


def register(engine: Engine) -> None:
    files = FileHistory(engine.store, engine.settings.feature_options["undo"])
    extensions = engine.extensions
    extensions.add(files)
    kinds = {
        "file": ChangeKind(reverser=lambda: files, needs_agent=_is_in_remote_sandbox),
        COMPENSATED: ChangeKind(reverser=Compensator, needs_agent=lambda change: True),
    }
    extensions.add(UndoExtensions(kinds))
    extensions.setup_hooks.append(lambda setup: msgspec.structs.replace(setup, wrapper=files))
    extensions.job_handlers["undo"] = functools.partial(drive_undo, engine)
    extensions.cleanup_hooks.append(files.forget)
    extensions.scans.append(functools.partial(files.tidy, engine.tasks.spawn))


def _is_in_remote_sandbox(change: Change) -> bool:
    return change.where.get("sandbox") is not None


FEATURE = Feature(register, entry_types=(UndoRequested, ReversalIntent, ReversalEnded))
