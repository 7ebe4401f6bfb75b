"""The features of every runtime. To add one, add its line here."""

import pkgutil

from backstay.engine.feature import Feature
from backstay.journal import codec, holds

# They register in this order, so a feature comes after those that it builds on.
_LISTED = (
    "backstay.engine.background_work:FEATURE",
    "backstay.undo.feature:FEATURE",
    "backstay.sql.feature:FEATURE",
    "backstay.memory.feature:FEATURE",
    "backstay.skills.feature:FEATURE",
    "backstay.tracing.feature:FEATURE",
    "backstay.users.feature:FEATURE",
    "backstay.uploads.feature:FEATURE",
    "backstay.credentials.feature:FEATURE",
    "backstay.erasure.feature:FEATURE",
    "backstay.operations.feature:FEATURE",
    "backstay.agents.feature:FEATURE",
    "backstay.schedules.feature:FEATURE",
    "backstay.learning.feature:FEATURE",
    "backstay.workflows.feature:FEATURE",
)
# A name that is wrong stops `import backstay` here.
FEATURES: tuple[Feature, ...] = tuple(pkgutil.resolve_name(name) for name in _LISTED)
codec.register_entry_types(kind for feature in FEATURES for kind in feature.entry_types)
for feature in FEATURES:
    holds.register_backup_hooks(feature.backup_hooks)
