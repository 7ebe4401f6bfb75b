"""A seeded walk through the public API, with workers dying beside it. A broken guarantee is named by its number."""

import collections
import contextlib
import math
import os
import random
import re
import signal
import time

from backstay import ApprovalClosed, Budget, InvalidInput, NotFound, RunAlreadyEnded, ThreadBusy, UndoConflict
from backstay import events as ev
from tests.guarantees.world import COMMAND, LIMIT, MISHAPS, SKILL, WHOLE, is_forbidden
from tests.waiting import PATIENCE, until

UNFINISHED = ("queued", "running", "waiting")
FAULTY = ("internal_error", "exception", "nondeterminism", "context", "definition")


class Broken(AssertionError):
    def __init__(self, guarantee, what):
        super().__init__(f"Guarantee {guarantee} is broken: {what}")
        self.guarantee = guarantee


def require(guarantee, holds, what):
    if not holds:
        raise Broken(guarantee, what)


class Tour:
    WEIGHTS = (
        {"start": 5, "decide": 6, "steer": 2, "cancel": 1, "kill": 1, "trap": 1, "compact": 1, "recall": 2}
        | {"undo": 3, "rewind": 1, "fork": 1, "delete": 0.5, "learn": 1}
        | {"mishap": 2, "deploy": 0.7, "deploy_without_policy": 0.3, "edit_during_command": 0.5}
    )

    def __init__(self, world, rt, learner, seed):
        self.world, self.rt, self.learner, self.dice = world, rt, learner, random.Random(seed)
        self.callers = {}  # by thread, of those that exist
        self.every_caller, self.agents = {}, {}
        self.runs = {}  # the thread of each run that was accepted
        self.budgets, self.sent, self.heard = {}, collections.defaultdict(list), {}
        self.allowed, self.cancelled, self.rewound = [], {}, set()
        self.repeats, self.commands, self.overtaken = collections.Counter(), set(), set()
        self.versions = [SKILL]
        self.did, self.broke, self.audited = collections.Counter(), set(), set()

    def walk(self, done, favoured):
        """Until `done(did)`, most often by the steps in `favoured(did)`. Then all is let finish, and is checked."""
        while not done(self.did):
            self.did["steps"] += 1
            odds = self.WEIGHTS | dict.fromkeys(favoured(self.did), 15)
            (name,) = self.dice.choices(list(odds), list(odds.values()))
            with contextlib.suppress(ThreadBusy, RunAlreadyEnded, ApprovalClosed):  # the workers got there first
                self.did[name] += bool(getattr(self, name)())
            self.check_memory(*self.dice.sample(list(self.callers), min(2, len(self.callers))))
            time.sleep(self.dice.random() * 0.04)
            if self.did["steps"] % 5 == 0:
                self.quiet_thread()
        self.settle(*self.callers)
        for thread in self.callers:
            self.audit(thread)
        self.check_memory(*self.callers)
        self.check_bills()

    # Steps. Each returns whether it had anything to act on.

    def start(self):
        thread, usd = self.any_thread(), self.dice.choice([None, None, 0.02, 0.005])
        if_busy = self.dice.choice(["queue", "error", "cancel", "overtake"])
        return self.submit(thread, f"Task {self.dice.random()}", usd, if_busy)

    def decide(self):
        for approval in (pending := self.rt.approvals()):
            with contextlib.suppress(ApprovalClosed):
                self.answer(approval)
        return pending

    def steer(self):
        run = found.id if (found := self.pick(UNFINISHED)) and found.agent == "chief" else self.start()
        self.rt.send(run, text := f"Note {self.dice.random()}")
        self.sent[run].append(text)
        return run

    def cancel(self):
        if (run := self.pick(UNFINISHED)) and self.rt.cancel(run).status == "cancelled":
            self.cancelled[run.id] = len(self.effects(run.id))
        return run

    def kill(self):
        if (workers := self.world.read("workers")) and workers[-1] not in self.world.read("killed"):
            self.world.note("killed", *workers[-1])
            with contextlib.suppress(ProcessLookupError):
                os.kill(workers[-1][0], signal.SIGKILL)
                return True
        return False

    def trap(self):
        """The next write kills its worker just after it has had its effect."""
        (self.world.folder / "trap").touch()
        return True

    def mishap(self):
        """The next write has its effect, and then raises. The model asks for it again."""
        (self.world.folder / MISHAPS[self.did["mishap"] % len(MISHAPS)]).touch()
        self.did["every mishap"] = len(set(self.world.read("mishaps"))) == len(MISHAPS)
        return True

    def deploy(self):
        """A refund waits for its approval while its tool is renamed, and its default and the policy change."""
        if not (thread := self.quiet_thread()):
            return False
        run = self.submit(thread, f"Refund {self.dice.randrange(10**9)}")
        until(lambda: self.status(run) not in ("queued", "running"))
        waited = self.status(run) == "waiting"
        self.replace_workers()
        self.settle(thread)
        self.audit(thread, skip=self.audited)
        return waited

    def deploy_without_policy(self):
        """A run that was accepted under a policy waits for the next release that has one."""
        if not (thread := self.quiet_thread()) or self.callers[thread] in self.broke:
            return False
        self.replace_workers(has_policy=False)
        run = self.submit(thread, f"Pay {8 * self.dice.randrange(10**8)}")
        until(lambda: self.status(run) != "queued" or self.rt.get(run).reason == "policy_missing")
        self.replace_workers()
        self.settle(thread)
        self.audit(thread, skip=self.audited)
        return True

    def edit_during_command(self):
        """A person saves one file and makes another while a command runs. Undoing the command harms neither."""
        if not (thread := self.quiet_thread()):
            return False
        folder, name = self.world.files(thread), f"{self.dice.randrange(10**9)}.txt"
        (folder / f"person-old-{name}").write_text("by a person\n")
        run = self.submit(thread, "Command " + COMMAND.format(name=name))
        until(lambda: (folder / name).exists() or self.status(run) not in ("queued", "running"))
        saved = dict.fromkeys([f"person-old-{name}", f"person-new-{name}"], "saved by a person\n")
        for each, text in saved.items():
            (folder / each).write_text(text)
        self.settle(thread)
        self.commands.add(run)
        ran = (folder / name).exists()
        with contextlib.suppress(UndoConflict):
            self.rt.undo(run)
        require(5, saved.items() <= self.tree(thread).items(), f"undoing {run} took back what a person saved")
        (folder / name).unlink(missing_ok=True)
        return ran

    def compact(self):
        return self.callers and self.rt.compact(self.dice.choice(list(self.callers))) is None

    def recall(self):
        thread = self.quiet_thread()
        said = " ".join(each.text for each in self.rt.messages(thread)) if thread else ""
        # One that was asked for before has newer matches, which come first and may fill the page.
        keys = [each for each in re.findall(r"(k\d{8}z) holds", said) if f"Recall {each}" not in said]
        if not keys:
            return False
        self.rt.compact(thread)
        before = len(self.rt.messages(thread))
        run = self.submit(thread, f"Recall {keys[0]}")
        self.settle(thread)
        # The call's own result counts, not the answer: the model may be cut off, or be shown only a preview.
        found = [each.text for each in self.rt.messages(thread)[before:] if getattr(each, "tool", "") == "recall"]
        found = found if self.rt.get(run).status == "completed" else []
        require(6, not found or keys[0][::-1] in found[0], f"{keys[0]} cannot be recalled in {thread}: {found}")
        return found

    def undo(self):
        """Its files go, a person's stay, and a conflict changes nothing."""
        if not ((thread := self.quiet_thread()) and (run := self.past_run(thread))):
            return False
        (self.world.files(thread) / f"person-{self.dice.random()}").write_text("by a person\n")
        if (written := self.written(run) & self.tree(thread).keys()) and self.dice.random() < 0.4:
            (self.world.files(thread) / min(written)).write_text("rewritten by a person\n")
        before = self.tree(thread)
        edited = any("person" in before[name] for name in written)
        try:
            self.rt.undo(run)
        except UndoConflict:
            require(5, edited and self.tree(thread) == before, f"the refused undo of {run} had no cause, or did harm")
            self.did["conflict"] += 1
            return True
        require(5, not edited, f"undoing {run} overwrote a person's edit")
        self.check_gone(thread, before, written)
        if written and self.dice.random() < 0.5:
            self.rt.redo(run)
            require(5, self.tree(thread) == before, f"redoing {run} did not bring its files back")
        return written

    def rewind(self):
        if not ((thread := self.quiet_thread()) and (run := self.past_run(thread))):
            return False
        self.audit(thread)
        mine = [each for each, home in self.runs.items() if home == thread]
        if thread in self.overtaken:  # Its runs did not start in the order in which they were accepted.
            if self.started_at(run) == math.inf:
                return False
            mine.sort(key=self.started_at)
        later, before = mine[mine.index(run) :], self.tree(thread)
        try:
            self.rt.rewind(run, skip=True)
        except InvalidInput as error:
            if thread not in self.overtaken or "wait" not in str(error):
                raise
            require(5, self.tree(thread) == before, f"the refused rewind of {run} did harm")
            return False
        written = {name for each in later for name in self.written(each) if "person" not in before.get(name, "")}
        self.check_gone(thread, before, written)
        kept, had = self.rt.messages(thread), self.heard.pop(thread)
        require(6, is_among(kept, had), f"rewinding {run} changed what came before it")
        self.rewound.update(later)
        return True

    def fork(self):
        is_crowded = len(self.callers) > 5 and self.did["fork"]
        if is_crowded or not ((thread := self.quiet_thread()) and (run := self.past_run(thread))):
            return False
        self.add_thread(fork := self.rt.fork(run, thread=f"t{len(self.every_caller)}"), self.callers[thread])
        kept = [each for each in self.rt.messages(fork) if "This conversation is a copy" not in each.text]
        require(6, is_among(kept, self.rt.messages(thread)), f"the fork of {run} has another conversation")
        return True

    def delete(self):
        if thread := self.quiet_thread():
            self.audit(thread)
            self.rt.delete(thread)
            del self.callers[thread]
            for run in [each for each, home in self.runs.items() if home == thread]:
                del self.runs[run]
                with contextlib.suppress(NotFound):
                    how = {"run_id": run, "caller": self.every_caller[thread], "context": {"paid": []}}
                    self.rt.start(self.agents[run], self.sent[run][0], **how)
                    raise Broken(2, f"{run} was accepted again after its thread was deleted")
        return thread

    def learn(self):
        """With no scorer nothing can be proven, so the skill changes only on a person's word."""
        skill, learning = self.world.skill, self.learner.learning
        proposals = learning.propose("manners", request=f"Add a rule, {self.dice.random()}.").proposals
        require(7, skill.read_bytes() == self.versions[-1], "the skill changed with no evidence and nobody's word")
        for proposal in (each for each in proposals if each.status == "waiting"):
            if self.dice.random() < 0.3:
                learning.reject(proposal.id, by="ops")
                continue
            learning.accept(proposal.id, by="ops")
            self.versions.append(skill.read_bytes())
            self.did["adopt"] += 1
            if self.dice.random() < 0.5:
                learning.rollback("manners", by="ops")
                self.versions.pop()
        require(7, skill.read_bytes() == self.versions[-1], "a rejection or a rollback left other bytes")
        return proposals

    # Checks

    def audit(self, thread, skip=()):
        """Of a thread with nothing unfinished."""
        said = " ".join(each.text for each in self.rt.messages(thread))
        require(1, "there is no tool named" not in said, f"a call in {thread} was lost when its tool was renamed")
        for id in [each for each, home in self.runs.items() if home == thread and each not in skip]:
            self.audited.add(id)
            run, effects = self.rt.get(id), self.effects(id)
            events = list(self.events(id))
            self.did["compaction"] += any(isinstance(each, ev.Note) and each.kind == "compacted" for each in events)
            self.did["subagent"] += any(each.run != id for each in events)
            self.did["interruption"] += len(run.interrupted)
            self.did[str(run.status)] += 1
            if run.reason == "spend_limit":
                self.broke.add(self.callers[thread])
            require(1, run.reason not in FAULTY, run.message)
            self.check_run(run, events)
            if run.status == "completed":
                require(8, run.output.endswith(WHOLE), f"{id} completed with {run.output!r}")
                lost = [text for text in self.sent[id] if text not in said and id not in self.rewound]
                require(1, not lost, f"{id} never heard {lost}")
            else:
                require(8, run.reason and run.message, f"{id} is {run.status}, and does not say why")
            require(2, len({each[:2] for each in effects}) == len(effects), f"a call ran twice: {effects}")
            require(3, len(effects) == self.cancelled.get(id, len(effects)), f"{id} acted after it was cancelled")
            self.check_permissions(id, effects)
            known = {(each.run, each.call) for each in [*run.interrupted, *events] if is_told(each)}
            require(8, {each[:2] for each in effects} <= known, f"{id} had an effect that it does not report")
            require(4, run.usage.usd <= (self.budgets[id] or LIMIT), f"{id} spent {run.usage.usd}")

    def check_run(self, run, events):
        """For a walk with more steps, to check what those promise."""

    def check_permissions(self, id, effects):
        done = collections.Counter((name, cents) for _, _, name, cents, _, _ in effects)
        for (name, cents), times in done.items():
            require(2, times <= 1 + self.repeats[id, cents], f"{id} did {name}({cents}) {times} times, unasked")
        refunds = collections.Counter((cents, unit) for _, _, name, cents, unit, _ in effects if name == "refund")
        unasked = refunds - collections.Counter(shown for run, shown in self.allowed if run == id)
        require(3, not unasked, f"{id} refunded {list(unasked)}, which no approver saw")
        for _, _, name, cents, _, release in effects:
            require(3, name != "pay" or not is_forbidden(cents, release), f"{id} paid {cents} against the policy")

    def check_memory(self, *threads):
        for thread in threads:
            now, had = self.rt.messages(thread), self.heard.get(thread, [])
            require(6, is_among(had, now), f"{thread} has lost messages")
            self.heard[thread] = now

    def check_bills(self):
        billed = collections.Counter()
        for thread, usd in self.world.read("bills"):
            # A subagent's thread is named after the run above it. A request for a summary names no thread.
            billed[self.every_caller.get(thread.partition("-")[0])] += usd
        counted = {caller: self.rt.usage(caller=caller).usd for caller in self.every_caller.values()}
        for caller, usd in counted.items():
            require(4, billed[caller] - 1e-6 <= usd <= LIMIT, f"{caller} was billed {billed[caller]}, not {usd}")
        require(4, billed.total() - 1e-6 <= sum(counted.values()), "more was billed than was counted")

    def check_gone(self, thread, before, written):
        expected = {name: text for name, text in before.items() if name not in written}
        require(5, self.tree(thread) == expected, f"in {thread}, {sorted(written)} should have gone, and nothing else")

    # The rest

    def replace_workers(self, has_policy=True):
        before = len(self.world.read("workers"))
        self.world.note("releases", self.world.release()[0] + 1, has_policy)
        until(lambda: len(self.world.read("workers")) > before)

    def any_thread(self):
        if sum(caller not in self.broke for caller in self.callers.values()) < 3:  # or no run could do anything
            self.add_thread(f"t{len(self.every_caller)}", f"caller-{len(self.every_caller)}")
        return self.dice.choice(list(self.callers))

    def add_thread(self, thread, caller):
        self.callers[thread] = self.every_caller[thread] = caller
        with contextlib.suppress(NotFound):
            return self.rt.messages(thread)
        return self.rt.create_thread(id=thread, caller=caller)

    def submit(self, thread, prompt, usd=None, if_busy="queue", agent=None):
        id = f"{thread}-{len(self.budgets)}"
        self.budgets[id] = usd
        how = {"run_id": id, "thread": thread, "caller": self.callers[thread], "budget": Budget(usd=usd)}
        self.agents[id] = agent or self.world.chief
        self.rt.start(self.agents[id], prompt, **how, context={"paid": []}, if_busy=if_busy)
        if if_busy == "overtake":
            self.overtaken.add(thread)
        self.runs[id] = thread
        self.sent[id].append(prompt)
        return id

    def answer(self, approval):
        if (luck := self.dice.random()) < 0.25:
            return self.rt.deny(approval, by="ops")
        edited = None
        if luck < 0.5 and "cents" in approval.arguments:
            edited = approval.arguments | {"cents": self.dice.randrange(10**9)}
        try:
            self.rt.approve(approval, by="ops", args=edited)
        except InvalidInput as error:
            require(1, "no longer has a tool" not in str(error), f"{approval.id} was lost when its tool was renamed")
            raise
        shown = edited or approval.arguments
        self.repeats[approval.run, shown.get("cents")] += approval.kind == "repeat"
        self.did["repeat"] += approval.kind == "repeat"
        return self.allowed.append((approval.run, (shown.get("cents"), shown.get("currency"))))

    def settle(self, *threads):
        deadline = time.monotonic() + PATIENCE
        busy = [id for id, home in self.runs.items() if home in threads]
        while busy := [id for id in busy if self.status(id) in UNFINISHED]:
            require(1, time.monotonic() < deadline, f"{[self.rt.get(id) for id in busy]} never ended")
            self.unblock()
            time.sleep(0.02)

    def unblock(self):
        self.decide()

    def status(self, id):
        try:
            return self.rt.get(id).status
        except NotFound:
            raise Broken(1, f"{id} was accepted, and is gone") from None

    def quiet_thread(self):
        if thread := self.callers and self.dice.choice(list(self.callers)):
            self.settle(thread)
            self.check_memory(thread)
            self.audit(thread, skip=self.audited)
        return thread

    def pick(self, statuses):
        found = [each for each in self.rt.runs() if each.status in statuses and each.id in self.runs]
        return found and self.dice.choice(found)

    def past_run(self, thread):
        passed_by = self.rewound | self.commands
        found = [each for each, home in self.runs.items() if home == thread and each not in passed_by]
        return found and self.dice.choice(found[-3:])

    def events(self, id):
        yield from self.rt.events(id)
        for child in self.rt.runs(parent=id):
            yield from self.events(child.id)

    def started_at(self, id):
        """The run's first position in its thread, after the queue."""
        return next((each.id for each in self.rt.events(id) if isinstance(each, ev.RunStarted)), math.inf)

    def effects(self, id):
        return [each for each in self.world.read("effects") if each[0].partition("~")[0] == id]

    def written(self, id):
        started = (each for each in self.events(id) if isinstance(each, ev.CallStarted) and each.tool == "write_file")
        return {re.search(r"\d+\.txt", str(each.arguments))[0] for each in started}

    def tree(self, thread):
        return {path.name: path.read_text() for path in self.world.files(thread).iterdir()}


def is_among(some, messages):
    """Whether they are all there, in order. News of an undo may come before a message that was left unread."""
    remaining = iter(messages)
    return all(each in remaining for each in some)


def is_told(each):
    return isinstance(each, ev.CallFinished) or not isinstance(each, ev.Event)
