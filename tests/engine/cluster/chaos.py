"""Workers on a real PostgreSQL that are killed, frozen and cut off, and an audit of what they did to the world.

Each worker names a machine of its own, so the others learn of its death only by the failure timeout. A fault strikes
its victim between a write's intent and its effect. Every fourth run shares a spend limit, which is too small for them.
Every third is a workflow. Each run waits for one outside result, which is sent twice.

Workers reach the database directly, through PgBouncer, or over TCP from network namespaces of their own.
"""

import contextlib
import itertools
import json
import signal
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime

from backstay import Caller, Runtime, StoreError
from tests import postgres
from tests.durability.provider import PRICE, Provider
from tests.durability.workers import World
from tests.engine.cluster import app, network
from tests.engine.cluster.crew import Crew, Link
from tests.waiting import until

PLAN = ("look", "mail", "charge", "claim", "stamp")
ROUTES = ("direct", "pooler", "namespaces")
FAULTS = ("freeze", "partition", "cut", "restart", "kill")
WORKERS = 4
# In millionths of a dollar: a run costs about 6,300, and a workflow a third of that.
ALLOWANCE = 3_500


@dataclass
class Outcome:
    """`takeovers` has, for each run that a fault took from its worker, the seconds until it went on elsewhere."""

    limit: float
    runs: int = 0
    writes: int = 0
    billed: float = 0
    takeovers: dict[str, list[float]] = field(default_factory=dict)
    repeated: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    overspent: list[str] = field(default_factory=list)
    other: list[str] = field(default_factory=list)
    seen: Counter = field(default_factory=Counter)


def storm(runs, *, rounds, timeout, concurrency, route="direct"):
    with contextlib.ExitStack() as stack:
        return _Storm(stack, runs, rounds, timeout, concurrency, route).blow()


class _Storm:
    def __init__(self, stack, runs, rounds, timeout, concurrency, route):
        self.outcome = Outcome(limit=runs // 4 * ALLOWANCE / 1e6)
        self.rounds, self.timeout, self.flags = rounds, timeout, ("--concurrency", str(concurrency))
        self.share, self.accepted = -(-runs // (rounds * len(FAULTS))), []
        self.world = World(stack.enter_context(tempfile.TemporaryDirectory()))
        self.network = stack.enter_context(network.Network()) if route == "namespaces" else None
        self.server = stack.enter_context(postgres.server(durable=True, address=self.network and network.HUB))
        self.host = network.HUB if self.network else self.server.folder
        if route == "pooler":
            self.host = stack.enter_context(postgres.pooler(self.server))
        # What a partition cuts.
        self.link = self.network.machine() if self.network else stack.enter_context(Link(self.host))
        listens_on = network.HUB if self.network else "127.0.0.1"
        self.provider = stack.enter_context(Provider(self.script, pause=0, host=listens_on))
        settings = {"MODEL": self.provider.url, "WORLD": self.world.path.parent, "LIMIT": self.outcome.limit}
        self.crew = stack.enter_context(
            Crew("tests.engine.cluster.app:runtime", **{f"CLUSTER_{name}": value for name, value in settings.items()})
        )
        self.agent, self.machines = app.clerk(self.provider.url), itertools.count()
        self.front = stack.enter_context(Runtime(self.url(), drive="none"))
        self.pipeline, self.answers, self.is_over = app.pipeline(self.agent), {}, threading.Event()
        (webhook := threading.Thread(target=self.answer_claims, daemon=True)).start()
        stack.callback(webhook.join)
        stack.callback(self.is_over.set)

    def url(self, host=None):
        url = f"{self.server.url()}&failure_timeout={self.timeout}&machine=m{next(self.machines)}"
        return url.replace(self.server.folder, host or self.host)

    def start(self, count):
        if not self.network:
            return self.crew.start([self.url() for _ in range(count)], *self.flags)
        return [self.start_on(self.network.machine()) for _ in range(count)]

    def start_on(self, link):
        if self.network:
            return self.crew.start([self.url()], *self.flags, prefix=link.prefix)[0]
        return self.crew.start([self.url(link.folder)], *self.flags)[0]

    def answer_claims(self):
        """Send the result of each claim twice, as soon as the world shows the claim."""
        while not self.is_over.wait(0.05):
            callers = {f"{name}/claim": run.caller for name, run in self.accepted.copy()}
            for _, item, _ in self.world.lines("did"):
                while item in callers and len(answers := self.answers.setdefault(item, [])) < 2:
                    try:
                        answers.append(self.front.resolve(item, f"paid:{item}", tenant=callers[item].tenant))
                    except StoreError:
                        break

    def script(self, messages):
        """The provider's own bill for the runs under the limit, whether or not their workers lived to read a reply."""
        text, calls, written = app.script(messages)
        if any(message["role"] == "user" and message["content"].startswith("limited") for message in messages):
            read = sum(5 + len(message.get("content") or "") // 4 for message in messages)
            self.outcome.billed += (read * PRICE.input + written * PRICE.output) / 1e6
        return text, calls, written

    def submit(self, count):
        for number in range(len(self.accepted), len(self.accepted) + count):
            group = None if number % 4 else "limited"
            name, caller = f"{group or 'free'}-{number}", Caller("ann", tenant=f"t{number % 5 * bool(not group)}")
            agent = self.agent if number % 3 else self.pipeline
            run = self.front.start(agent, " ".join([name, *PLAN]), caller=caller, group=group)
            self.accepted.append((name, run))

    def blow(self):
        linked, workers = self.start_on(self.link), []
        for fault in FAULTS * self.rounds:
            # On a slow machine the victim may have lost its runs before the fault came. Then it proved nothing.
            for tries in itertools.count():
                assert tries < 10, f"No {fault} took a run from its worker."
                workers += self.start(WORKERS - 1 - len(workers))
                victim = linked if fault == "partition" else workers.pop(0) if fault == "kill" else workers[1]
                if self.strike(fault, victim):
                    break
        with contextlib.suppress(TimeoutError):
            until(lambda: time.sleep(0.1) or not self.unfinished(), 60 + len(self.accepted) / 5)
        for worker in (linked, *workers):
            worker.terminate()
        codes = [worker.wait(60) for worker in (linked, *workers)]
        self.outcome.other += [f"a worker's exit code was {code}" for code in codes if code]
        self.audit()
        return self.outcome

    def unfinished(self):
        unfinished = "parent IS NULL AND status IN ('queued', 'running', 'waiting')"
        return self.server.execute(f"SELECT count(*) FROM backstay.runs WHERE {unfinished}")[0][0]

    def strike(self, fault, victim):
        """Returns whether it did what it was meant to."""

        def trapped():
            return [item for _, _, item in self.world.lines("trapped", victim.pid)[earlier:]]

        until(lambda: time.sleep(0.05) or self.unfinished() <= self.share // 2, 60 + self.share)
        earlier, left = self.world.count("trapped", victim.pid), self.share
        (trap := app.trap(self.world, victim.pid)).touch()
        while left > 0 or not trapped():  # at least this fault's share, and on until the victim has one of them
            self.submit(1)
            left -= 1
            time.sleep(0 if left > 0 else 0.2)
            assert left > -300, "The victim takes no runs."
        began, hit = time.time(), True
        if fault in ("cut", "restart"):
            getattr(self.server, fault)()
        else:
            if fault == "partition":
                self.link.cut()
            else:
                victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            held = self.held(victim)
            until(lambda: time.sleep(0.05) or not self.held(victim), 60 + self.timeout)
            until(lambda: time.sleep(0.05) or self.world.count("reconciled", False, trapped()[0]))
            if hit := [seconds for (run,) in held for seconds in self.takeover(run, began)]:
                self.outcome.takeovers.setdefault(fault, []).extend(hit)
        self.link.mend()
        trap.unlink()
        victim.send_signal(signal.SIGCONT)
        self.outcome.seen[f"faults: {fault}"] += 1
        return bool(hit)

    def takeover(self, run, began):
        """The seconds until the entry after its takeover. It has none if its last commit was already on its way."""

        def since_crash():
            entries = map(json.loads, self.front.export(self.front.get(run).thread, exact=True).splitlines())
            later = [(each["type"], datetime.fromisoformat(each["at"]).timestamp() - began) for each in entries]
            return [*itertools.dropwhile(lambda each: each[0] != "crashed" or each[1] <= 0, later)]

        return [until(lambda: since_crash()[1:])[0][1]] if since_crash() else []

    def held(self, worker):
        its = f"owner = '{worker.owner}' AND run > '' AND root IS NULL"
        return self.server.execute(f"SELECT run FROM backstay.threads WHERE {its}")

    def audit(self):
        outcome, lines = self.outcome, self.world.lines()
        done = Counter(words[1] for words in lines if words[0] == "did")
        keys = Counter(item for item, _ in {tuple(words[1:]) for words in lines if words[0] == "stamped"})
        outcome.runs, outcome.writes = len(self.accepted), done.total()
        outcome.repeated += [f"{item} happened {count} times" for item, count in done.items() if count > 1]
        outcome.repeated += [f"{item} had {count} idempotency keys" for item, count in keys.items() if count > 1]
        outcome.seen.update(f"reconciled as {words[1]}" for words in lines if words[0] == "reconciled")
        outcome.seen.update(f"results {answer}" for answers in self.answers.values() for answer in answers)
        outcome.repeated += [
            f"{item} was delivered twice" for item, each in self.answers.items() if each.count("delivered") > 1
        ]
        counted = 0
        for name, started in self.accepted:
            run = self.front.get(started)
            counted += run.usage.usd if run.group else 0
            outcome.seen[f"{'workflows' if run.agent == 'pipeline' else 'runs'} {run.status}"] += 1
            outcome.seen["calls reported as interrupted"] += len(run.interrupted)
            interrupted = {each.arguments["item"] for each in run.interrupted}
            result = "" if f"{name}/claim" in interrupted else f" paid:{name}/claim"
            if run.status == "completed" and run.output == f"Finished {name}.{result}":
                known = {*done, *keys, *interrupted}
                outcome.other += [f"{name}/{each} never happened" for each in PLAN[1:] if f"{name}/{each}" not in known]
            elif not (run.status == "stopped" and run.group):
                outcome.lost.append(f"{run.id}: {run.status}, {run.reason}, {run.message or run.output}")
        spent = {"billed": outcome.billed, "counted": counted}
        outcome.overspent += [f"${usd} was {how}" for how, usd in spent.items() if usd > outcome.limit]
        outcome.other += [f"a call had not exactly one result: {each}" for each in self.provider.malformed]
        if jobs := self.server.execute("SELECT id FROM backstay.pgqueuer"):
            outcome.other.append(f"jobs were left in the queue: {jobs}")
