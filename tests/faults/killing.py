"""A host that is killed at random moments until its graph finishes, and the promise checked."""

import random
import signal
import time
from collections import Counter
from pathlib import Path

from faults.history import stored_events, stored_work
from faults.processes import Child, say

from graphfold.actors import Finish, Retry, System, Work
from graphfold.eventlog import EventLog
from graphfold.projections import replay

ITEMS = 36
KEYS = ("x", "y", "z")
LONGEST_RUN = 0.004


def plan(seed):
    """Work in dependency order. A quarter of it must be confirmed, and some fails once."""
    choose = random.Random(seed)
    work = []
    for number in range(ITEMS):
        earlier = [item.work_id for item in work[-8:]]
        work.append(
            Work(
                f"w{number}",
                agent=choose.choice(["add", "add_async"]),
                args={"flaky": choose.random() < 0.15},
                after=choose.sample(earlier, min(len(earlier), choose.randint(0, 3))),
                retry=Retry(2, delay=0.002),
                replay="confirm" if choose.random() < 0.25 else "safe",
            )
        )
    return work


def true_outputs(seed):
    outputs = {}
    for item in plan(seed):
        outputs[item.work_id] = 1 + sum(outputs[name] for name in item.after)
    return outputs


def add(run):
    say("ran", run.work_id, run.run_id, run.attempt)
    run.note("thinking")
    time.sleep(random.uniform(0, LONGEST_RUN))
    if run.args and run.args["flaky"] and run.attempt == 1:
        raise ConnectionError("try again")
    return 1 + sum(run.inputs.values())


async def add_async(run):
    return add(run)


def split(run):
    say("ran", run.work_id, run.run_id, run.attempt)
    for key in KEYS:
        run.emit(key, key=key)
        time.sleep(random.uniform(0, LONGEST_RUN))


def supervise(turn):
    """Adds work once the plan is done, and finishes once that is."""
    states = {row.work_id: row.state for row in turn.view.readiness.work}
    if len(states) >= ITEMS and set(states.values()) == {"completed"}:
        if "split" in states:
            turn.schedule_update(finish=Finish(["split"], "done"))
        else:
            turn.schedule_update(
                add_work=[Work("split", agent="split"), Work("part", agent="add", each="split")]
            )


def host(path, seed, decision):
    """The same script in every life. `decision` is what to do about unknown outcomes."""
    agents = {"add": add, "add_async": add_async, "split": split}
    work = plan(seed)
    say("opening")
    with System(
        path, agents, supervisor=supervise, max_concurrency=4, max_supervisor_turns=10_000
    ) as system:
        graph = system.graph("g")
        for start in range(0, ITEMS, 12):
            graph.schedule_update(add_work=work[start : start + 12])
            say("acknowledged", start + 12)
        while True:
            result = graph.reconcile_and_wait()
            if result.supervisor_error:  # Three turns in a row were killed.
                graph.wake()
                continue
            assert not result.failures, result
            deferred = result.deferred.items()
            unknown = [name for name, why in deferred if why.reason == "replay_confirm_required"]
            if not unknown or decision == "wait":
                break
            for name in unknown:
                if decision == "confirm" or name not in true_outputs(seed):
                    say("confirming", name)
                    graph.confirm_replay(name)
                else:
                    graph.resolve(name, output=true_outputs(seed)[name])
        assert replay(system.log, "g") == graph.view()
        if graph.is_closed:
            outputs = {item.work_id: graph.output(item.work_id) for item in work}
            assert outputs == true_outputs(seed)
            assert dict(graph.output("part")) == dict.fromkeys(KEYS, 1)
            say("finished")


class Witness:
    """Holds what the host said in all of its lives against what its log says after each."""

    def __init__(self, path, seed):
        self.path = path
        self.must_confirm = {item.work_id for item in plan(seed) if item.replay == "confirm"}
        self.completed = set()
        self.run_ids = {}
        self.attempts = set()
        self.confirmations = Counter()
        self.acknowledged = 0
        self.finished = False

    def hear(self, kind, *facts):
        if kind == "ran":
            name, run_id, attempt = facts
            assert name not in self.completed, f"{name} ran after its result was committed"
            assert self.run_ids.setdefault(name, run_id) == run_id, f"{name} changed its run id"
            assert (name, attempt) not in self.attempts, f"attempt {attempt} of {name} ran twice"
            self.attempts.add((name, attempt))
        elif kind == "confirming":
            self.confirmations[facts[0]] += 1
        elif kind == "acknowledged":
            self.acknowledged = max(self.acknowledged, facts[0])
        elif kind == "finished":
            self.finished = True

    def read_log(self):
        if not (self.path / "data.mdb").exists():
            assert not (self.acknowledged or self.attempts)
            return
        work = stored_work(self.path)
        assert len(work) >= self.acknowledged, "an acknowledged update was lost"
        completed = {name for name, row in work.items() if row.state == "completed"}
        assert completed >= self.completed, "a committed result was lost"
        self.completed = completed
        for name, attempt in self.attempts:
            assert work[name].run_id == self.run_ids[name], f"{name} ran without its claim"
            assert work[name].attempts >= attempt, f"{name} ran before its begin was durable"
        events = stored_events(self.path)
        claims = Counter(event.work_id for event in events if event.kind == "intent_claimed")
        assert set(claims.values()) <= {1}, "an intent was claimed twice"
        failures = Counter(
            event.work_id
            for event in events
            if event.kind == "attempt_rearmed" and event.value["cause"] == "failed"
        )
        runs = Counter(name for name, _ in self.attempts)
        for name in self.must_confirm:
            allowed = 1 + failures[name] + self.confirmations[name]
            assert runs[name] <= allowed, f"{name} ran again unconfirmed"


def kill_until_finished(path: Path, seed: int) -> Counter:
    """Returns how many kills there were, and how many runs they cut short."""
    choose = random.Random(seed)
    witness = Witness(path, seed)
    tally = Counter()
    while not witness.finished:
        assert tally["lives"] < 10 * ITEMS, "the graph makes no progress"
        tally["lives"] += 1
        decision = choose.choice(["wait", "confirm", "confirm", "resolve"])
        # One line is the moment of opening. In the first life, that is the log's creation.
        lines = 1 if choose.random() < 0.15 else choose.randint(2, 14)
        delay = choose.uniform(0, 2 * LONGEST_RUN)
        with Child(host, path, seed, decision) as child:
            for count, message in enumerate(child, 1):
                witness.hear(*message)
                if count == lines:
                    time.sleep(delay)
                    child.kill()
            status = child.process.wait()
        assert status in (0, -signal.SIGKILL), f"the host ended with status {status}"
        tally["kills"] += status != 0
        witness.read_log()
    with EventLog.open(path, readonly=True) as log:
        assert log.graph_ids(closed=True) == ["g"]
    tally["cut short"] = sum(
        event.kind == "attempt_rearmed" and event.value["cause"] == "lost"
        for event in stored_events(path)
    )
    return tally
