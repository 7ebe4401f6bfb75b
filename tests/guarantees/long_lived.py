"""The walk's steps and checks for runs that live long: outside results, overtaking, handoffs and workflows."""

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor

from backstay import ApprovalClosed, Runtime
from backstay import events as ev
from tests.guarantees.tour import Tour, require
from tests.guarantees.world import WITHDRAW
from tests.waiting import until

WORKING = ("queued", "running")


class LongLivedTour(Tour):
    WEIGHTS = (
        Tour.WEIGHTS
        | {"resolve": 3, "race_results": 1, "start_workflow": 1.5}
        | {"overtake": 3, "change_mind": 0.7, "hand_over": 0.7}
    )

    def __init__(self, *args, webhook):
        super().__init__(*args)
        self.webhook = webhook
        # By run and call: the key of a claim, the one result that was accepted for it, and what `resolve` said of that.
        self.verdicts = {}

    # Steps

    def resolve(self):
        """Two runtimes give each new claim a result at once. Its call may not wait yet, or not any more."""
        claims = [each for each in self.world.read("claims") if each[1:] not in self.verdicts]
        for key, run, call in claims:
            results = self.dice.sample(range(1, 10**9), 2)
            with ThreadPoolExecutor() as pool:
                said = list(pool.map(Runtime.resolve, [self.rt, self.webhook], [key, key], results))
            accepted = [each for each in zip(results, said, strict=True) if each[1] != "duplicate"]
            require(2, len(accepted) == 1, f"two results for {key} were {said}")
            self.verdicts[run, call] = (key, *accepted[0])
            self.did[f"result {accepted[0][1]}"] += 1
        return claims

    def race_results(self):
        """The results come as soon as the claim is filed, and the worker dies just before or just after them."""
        if not (thread := self.quiet_thread()):
            return False
        dies_in_the_tool = self.dice.random() < 0.5 and self.trap()
        run = self.submit(thread, f"Claim {self.dice.randrange(10**9)}")
        until(lambda: self.effects(run) or self.status(run) not in WORKING)
        self.resolve()
        if not dies_in_the_tool:
            self.kill()
        self.finish(thread)
        return True

    def start_workflow(self):
        if_busy = self.dice.choice(["queue", "overtake"])
        return self.submit(self.any_thread(), f"Batch {self.dice.random()}", None, if_busy, self.world.batch)

    def overtake(self):
        if not (waiting := self.pick(["waiting"])):
            waiting = self.wait_for_refund(self.quiet_thread())
        return waiting and self.submit(waiting.thread, f"Task {self.dice.random()}", if_busy="overtake")

    def change_mind(self):
        """The caller takes a refund back, and then it is approved. It must not be paid."""
        if not (first := self.wait_for_refund(self.quiet_thread())):
            return False
        approval = first.approvals[0]
        call = [each for each in self.rt.messages(first.thread) if each.role == "assistant"][-1].calls[0].id
        second = self.submit(first.thread, f"Withdraw {call}", if_busy="overtake")
        if self.dice.random() < 0.5:
            self.kill()
        with contextlib.suppress(ApprovalClosed):
            self.rt.approve(approval, by="ops")
            self.allowed.append((first.id, (approval.arguments["cents"], approval.arguments["currency"])))
        self.finish(first.thread)
        was_asked = any(isinstance(each, ev.CallStarted) and each.tool == WITHDRAW for each in self.rt.events(second))
        is_paid = (first.id, call) in {each[:2] for each in self.effects(first.id)}
        require(3, not (was_asked and is_paid), f"{first.id} paid a refund that had been taken back")
        return was_asked

    def hand_over(self):
        """The agent that was handed the thread answers its next message."""
        if not (thread := self.quiet_thread()):
            return False
        first = self.submit(thread, f"Transfer {self.dice.random()}")
        self.kill()
        self.finish(thread)
        second = self.submit(thread, f"Answer {self.dice.random()}")
        self.finish(thread)
        handed = [each.agent for each in self.rt.events(first) if isinstance(each, ev.HandedOff)]
        answered = self.rt.get(second)
        if not handed or answered.status != "completed" or list(self.handoffs(second)):
            return False
        require(1, answered.last_agent == handed[-1], f"{thread} was handed to {handed}, not {answered.last_agent}")
        return True

    # Checks

    def check_run(self, run, events):
        require(1, not self.world.read("malformed"), f"a provider would refuse {self.world.read('malformed')[:1]}")
        finished = [each for each in events if isinstance(each, ev.CallFinished)]
        self.did["sleep"] += any(each.tool == "sleep" for each in finished)
        self.check_results(run, [each for each in finished if each.tool == "claim"])
        if run.status != "completed":
            return
        own = [each for each in finished if each.run == run.id]
        paid = sorted(each.call for each in own if each.tool == "pay")
        require(1, sorted(run.context["paid"]) == paid, f"{run.id} paid in {paid}, and its context is {run.context}")
        self.did["context"] += bool(paid)
        if run.agent == "batch":
            verdict = next((each.result for each in own if each.tool == "claim"), None)
            require(1, f"Verdict {verdict}." in run.output, f"{run.id} was given {verdict}, and says {run.output}")
            self.did["workflow"] += 1

    def check_results(self, run, finished):
        got = collections.defaultdict(list)
        for each in finished:
            got[each.run, each.call].append(int(each.result))
        for (asker, call), (key, result, said) in self.verdicts.items():
            if asker.partition("~")[0] != run.id:
                continue
            results = got.pop((asker, call), [])
            require(2, len(results) <= 1 and self.rt.resolve(key, 0) == "duplicate", f"{key} took a second result")
            is_owed = said == "delivered" or (said == "kept" and self.has_waited(asker, call))
            require(1, results == [result] or not (results or is_owed), f"{result} was {said} to {key}: got {results}")
            self.did["claim"] += len(results)
        require(1, not got, f"{run.id} has results that nobody gave: {got}")

    # The rest

    def unblock(self):
        self.decide()
        self.resolve()

    def finish(self, thread):
        self.settle(thread)
        self.audit(thread, skip=self.audited)

    def wait_for_refund(self, thread):
        """Return a new run of the thread once it waits for a refund's approval, or None if it does not."""
        if not thread:
            return None
        id = self.submit(thread, f"Refund {(cents := self.dice.randrange(10**9))}")
        until(lambda: self.status(id) not in WORKING)
        run = self.rt.get(id)
        return run if [each.arguments.get("cents") for each in run.approvals] == [cents] else None

    def has_waited(self, run, call):
        return any(isinstance(each, ev.CallWaiting) and each.call == call for each in self.rt.events(run))

    def handoffs(self, run):
        return (each for each in self.rt.events(run) if isinstance(each, ev.HandedOff))
