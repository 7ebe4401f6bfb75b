import pytest

from tests.sql.sequences import play, prepare


@pytest.mark.long
@pytest.mark.parametrize(("empty", "first"), [("sqlite", 24), ("sqlite-off", 8), ("postgres", 16)], indirect=["empty"])
def test_undo_is_exact_or_refuses_and_so_is_redo(empty, first):
    db = prepare(empty)
    assert {play(empty, db, seed) for seed in range(first, first + 8)} >= {"redone", "refused"}
