import collections

import pytest

from backstay import AsyncRuntime
from backstay.sandbox import Sandbox, local
from tests.undo.file_sequences import check_sequence


@pytest.mark.long
async def test_random_runs_are_restored_exactly_or_refused_with_nothing_changed(tmp_path, store):
    root = tmp_path / "root"
    async with AsyncRuntime(store, resources={Sandbox: lambda run: local(root)}) as rt:
        ends = collections.Counter([await check_sequence(rt, root, seed) for seed in range(25)])
    assert min(ends[end] for end in ("restored", "merged", "refused")) >= 2, ends
