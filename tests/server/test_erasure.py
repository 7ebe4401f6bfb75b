import pytest

from tests.operations.desk import stored_bytes
from tests.server.conftest import furnish

ID, REQUEST = "zelda.quill", "Name the unit."


@pytest.mark.parametrize("is_adopted", [False, True])
async def test_a_person_is_erased_from_learning_and_the_skill_stays(rt, user, boss, store, is_adopted):
    zelda = await user(ID, "admin")
    things = await furnish(rt, zelda)
    if is_adopted:
        assert (await zelda.ok(f"POST /proposals/{things['proposal']}/accept", {}))["status"] == "accepted"
    skill = await boss.ok("GET /skills/refunds")
    assert all(each.encode() in stored_bytes(store) for each in (ID, REQUEST))

    assert (await boss.ok("POST /erasures", {"caller": ID}))["removed"]["proposals"] == 1
    left = stored_bytes(store)
    assert [left[at - 200 : at + 100] for each in (ID, REQUEST) if (at := left.find(each.encode())) >= 0] == []
    assert await boss.ok("GET /skills/refunds") == skill
    assert len(await boss.items("/proposals")) == is_adopted
