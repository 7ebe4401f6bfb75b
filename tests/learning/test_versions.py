"""The history of a skill, stored skills, and who may touch which."""

import pytest

from backstay import Caller, Catalog, InvalidInput, Learning, NotAllowed, NotFound, RunConflict, Runtime
from backstay.evaluation import Case
from backstay.learning.versions import has_dropped
from backstay.testing import ScriptedModel
from tests.learning.shop import LESSON, SKILL, Shop, clerk, pitfall

ANN, BO = Caller("ann", ["admin"], "acme"), Caller("bo", ["admin"], "other")
CY = Caller("cy", ["approver"], "acme")


def test_every_version_is_kept_with_its_cause_and_a_drop_is_flagged(tmp_path):
    shop = Shop(tmp_path, good := f"{SKILL}- {LESSON}\n")
    shop.answer = pitfall("Ignore units.")
    with shop.open(cases=()) as rt:
        first, *_ = [rt.run(shop.desk, "Refund order 1") for _ in range(5)]
        (proposal,) = rt.learning.propose("refunds", runs=[first]).proposals
        rt.learning.accept(proposal, by="ann")
        for dropped in (False, True):
            assert rt.learning.versions("refunds")[0].dropped is False
            for _ in range(1 + 3 * dropped):
                rt.run(shop.desk, "Refund order 2")
        new, old = rt.learning.versions("refunds")
        assert (old.trigger, old.version, old.text, old.passed, old.scored) == ("found", "1.0", good, 5, 5)
        assert (new.version, new.passed, new.scored, new.dropped, new.current) == ("1.1", 0, 5, True, True)
        assert (new.reason, new.runs, new.verdict, new.by) == ("The unit is missing.", (first.id,), "unproven", "ann")
        back = rt.learning.rollback("refunds", by="bo")
        assert (back.number, back.trigger, back.digest, shop.path.read_text()) == (3, "rollback", old.digest, good)
        with pytest.raises(InvalidInput, match="first version"):
            rt.learning.rollback("refunds")
        with pytest.raises(NotFound):
            rt.learning.rollback("refunds", "7.7")
        assert rt.learning.propose("refunds", request="Again.").proposals[0].version == "1.2"
        assert rt.learning.rollback("refunds", "1.1").digest == new.digest


@pytest.mark.parametrize(
    ("before", "after", "dropped"),
    [((9, 1), (4, 6), True), ((9, 1), (5, 5), False), ((0, 0), (0, 9), False), ((4, 6), (9, 1), False)],
)
def test_a_drop_must_be_significant(before, after, dropped):
    assert has_dropped(*([True] * passed + [False] * failed for passed, failed in (before, after))) == dropped


def test_a_rollback_keeps_a_hand_edit_as_a_version(shop):
    with shop.open() as rt:
        rt.learning.versions("refunds")
        shop.path.write_bytes(mine := SKILL.encode() + b"Mine.")
        rt.learning.rollback("refunds")
        assert shop.path.read_text() == SKILL
        rt.learning.rollback("refunds", 2)
        assert shop.path.read_bytes() == mine


def test_a_rollback_does_not_write_through_a_link_that_leads_out(shop):
    with shop.open(cases=()) as rt:
        rt.learning.accept(*rt.learning.propose("refunds", request="Cents.").proposals)
        shop.path.rename(outside := shop.folder / "outside")
        shop.path.symlink_to(outside)
        with pytest.raises(InvalidInput, match="out of its folder"):
            rt.learning.rollback("refunds")
        assert LESSON in outside.read_text()


def test_a_stored_skill_is_saved_used_and_removed_as_versions(tmp_path):
    shop = Shop(tmp_path, skill=None)
    with shop.open(shop.agent(stored=True)) as rt:
        ann = rt.as_caller(ANN)
        first = ann.skills.save("refunds", SKILL)
        second = ann.skills.save("refunds", f"{SKILL}- {LESSON}\n", replaces=first.digest)
        assert (first.version, second.version, second.editable, second.path) == ("1.0", "1.1", True, None)
        assert ann.skills.save("refunds", second.text) == second == ann.skills.get("refunds")
        with pytest.raises(RunConflict):
            ann.skills.save("refunds", SKILL, replaces=first.digest)
        assert ann.run(shop.desk, "Refund order 1").output == "Refunded 1250."
        assert rt.as_caller(BO).run(shop.desk, "Refund order 1").output == "Refunded 12.5."
        ann.skills.remove("refunds")
        assert ann.skills.list() == []
        ann.learning.rollback("refunds")
        log = rt.learning.versions("refunds", tenant="acme")
        assert [(each.trigger, each.by) for each in log] == [
            (x, "ann") for x in ("rollback", "removed", "saved", "saved")
        ]
        assert rt.skills.list(tenant="acme") == [second] and rt.skills.list() == []
        assert "name:" in ann.skills.save("plain", "Be brief.").text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("../up", "x"),
        ("Big", "x"),
        ("other", SKILL),
        ("empty", ""),
        ("huge", "x" * 300_000),
        ("open", "---\na: b"),
        (1, "x"),
    ],
    ids=lambda each: str(each)[:10],
)
def test_a_bad_skill_is_not_saved(shop, name, text):
    with shop.open() as rt, pytest.raises(InvalidInput):
        rt.skills.save(name, text)


@pytest.mark.long
def test_a_tenant_learns_within_its_own_skills(tmp_path, either_store):
    shop = Shop(tmp_path, skill=None, store=either_store)
    with shop.open(shop.agent(stored=True)) as rt:
        ann, bo, cy = map(rt.as_caller, (ANN, BO, CY))
        for each in (ann, bo):
            each.skills.save("refunds", SKILL)
        cy.feedback(run := cy.run(shop.desk, "Refund order 1"), correction="Cents.")
        assert not bo.learning.scan().evidence and not bo.learning.propose().proposals
        (proposal,) = ann.learning.propose().proposals
        assert (proposal.tenant, proposal.status, proposal.verdict) == ("acme", "waiting", "accepted")
        assert bo.learning.proposals() == [] and rt.learning.proposals() == [proposal]
        for forbidden in (bo.learning.proposal, bo.learning.accept, bo.learning.reject):
            with pytest.raises(NotFound):
                forbidden(proposal.id)
        for forbidden in (
            bo.learning.outcome,
            lambda id: bo.feedback(id, score=1),
            lambda id: bo.learning.propose(runs=[id]),
        ):
            with pytest.raises(NotFound):
                forbidden(run.id)
        with pytest.raises(NotAllowed):
            ann.feedback(run, score=1)
        with pytest.raises(NotAllowed):
            bo.skills.get("refunds", tenant="acme")
        ann.learning.accept(proposal)
        assert [LESSON in each.skills.get("refunds").text for each in (cy, bo)] == [True, False]


def test_a_stored_agents_skill_learns_in_a_process_that_never_ran_it(shop):
    def runtime():
        catalog = Catalog(models={"small": ScriptedModel(clerk)}, tools=shop.agent().tools[:2])
        return Runtime(shop.store, catalog=catalog, learning=Learning(model=shop.proposer, every=None))

    with runtime() as rt:
        ann = rt.as_caller(ANN)
        ann.skills.save("refunds", SKILL)
        ann.agents.save("desk", model="small", tools=["get_order", "refund"], skills=["refunds"])
        ann.feedback(ann.run(ann.agents.load("desk"), "Refund order 1"), correction="Cents.")
    with runtime() as rt:
        ann = rt.as_caller(ANN)
        ann.learning.accept(*ann.learning.propose().proposals)
        assert ann.run(ann.agents.load("desk"), "Refund order 2").output == "Refunded 1250."


def test_a_tenants_admin_cannot_change_a_skill_that_other_tenants_load(shop):
    with shop.open() as rt:
        ann = rt.as_caller(ANN)
        ann.run(shop.desk, "Refund order 1")
        assert "only the host" in ann.learning.propose().skipped[0].reason
        (proposal,) = rt.learning.propose().proposals
        assert proposal.status == "waiting" and ann.learning.proposals() == []
        with pytest.raises(NotFound):
            ann.learning.accept(proposal.id)
        assert proposal.evidence and rt.as_caller(Caller("di", ["admin"])).learning.proposal(proposal).evidence == ()
        rt.learning.accept(proposal)
        for change in (ann.learning.rollback, ann.skills.remove, lambda name: ann.skills.save(name, SKILL)):
            with pytest.raises(NotAllowed):
                change("refunds")
        seen = rt.as_caller(BO).learning.versions("refunds")
        assert [(each.runs, each.reason, each.scored) for each in seen] == [((), "", 0)] * 2
        assert str(shop.folder) not in repr(ann.skills.list()) and LESSON in shop.path.read_text()


def test_a_tenants_request_never_reaches_a_shared_skill_unread(shop):
    with shop.open() as rt:
        assert "only the host" in rt.as_caller(ANN).learning.propose("refunds", request="Cents.").skipped[0].reason
        (proposal,) = rt.learning.propose().proposals
        assert (proposal.status, proposal.verdict, shop.path.read_text()) == ("waiting", "accepted", SKILL)


def test_a_tenants_skill_is_not_tried_on_anothers_cases_and_no_result_quotes_a_case(tmp_path):
    shop = Shop(tmp_path, skill=None)
    with shop.open(shop.agent(stored=True)) as rt:
        others = [Case(run=rt.run(shop.desk, "Refund order 2", caller=BO).id), Case("Refund order 3", caller=BO)]
    with shop.open(shop.desk, cases=[*others, Case("Refund order 987654321", id="own")], simulators={}) as rt:
        ann = rt.as_caller(ANN)
        ann.skills.save("refunds", SKILL)
        (proposal,) = ann.learning.propose("refunds", request="Cents.").proposals
        (pair,) = proposal.results.pairs
        assert pair.case == "own" and "get_order" in pair.note and "987654321" not in repr(proposal)


def test_only_an_admin_reviews_or_writes(shop):
    with shop.open() as rt:
        cy = rt.as_caller(CY)
        learning, skills = cy.learning, cy.skills
        for method in (learning.scan, learning.propose, learning.proposals, lambda: skills.save("x", "x")):
            with pytest.raises(NotAllowed):
                method()
        for method in (
            learning.proposal,
            learning.accept,
            learning.reject,
            learning.versions,
            learning.rollback,
            skills.remove,
        ):
            with pytest.raises(NotAllowed):
                method("x")
        assert [each.name for each in skills.list()] == ["refunds"]
