"""Random commands and reopenings, against the model in store_model.py.

The store is a system's, so that the view actors fold what it commits. Nothing wakes the drive.
GRAPHFOLD_MACHINE_EXAMPLES and GRAPHFOLD_MACHINE_SEED ask for a longer or another run.
"""

import itertools
import os
import random
from collections import Counter
from operator import attrgetter

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import astuple, replace
from store_model import TERMINALS, GraphModel, Item, Refusal
from support.contract import recipe_id, writes_nothing

from graphfold.actors import Finish, RunEvent, Stop, System, Work
from graphfold.eventlog import GraphError
from graphfold.projections import replay
from graphfold.projections.replay import FOLDS, assemble_view

GRAPHS = ("g", "h")
OUTCOMES = ("waiting_permission", "delivered", "superseded", "retryable_failed", "retryable_failed")
salts = st.integers(0, 2**32)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, path, seen):
        super().__init__()
        self.path, self.seen = path, seen
        held = set()
        self.models = {graph_id: GraphModel(held) for graph_id in GRAPHS}
        self.live_views = {}
        self.serials = itertools.count()
        self.now = 1000.0
        self.open()

    def open(self):
        self.system = System(self.path, agents={}, clock=lambda: self.now)
        self.store = self.system.store

    def compare(self, name, expect, act, changed=lambda outcome: outcome[-1]):
        """The store answers as the model does, and writes exactly if something changed."""
        position = self.store.log.position
        try:
            expected = expect()
        except Refusal as refusal:
            with writes_nothing(self.store.log):
                try:
                    outcome = act()
                except GraphError as error:
                    outcome = error.reason
            assert outcome in tuple(refusal.reasons)
            self.seen[outcome] += 1
        else:
            assert act() == expected
            assert (self.store.log.position > position) == bool(changed(expected))
            self.seen[name if changed(expected) else f"{name} again"] += 1

    def pick(self, salt):
        """Commands are built from the model's state, so that most get past the first check."""
        die = random.Random(f"{salt} {next(self.serials)}")
        graph_id = die.choices(GRAPHS, [4, 1])[0]
        return die, graph_id, self.models[graph_id]

    @initialize(salt=salts)
    def start(self, salt):
        plan = [Item("a"), Item("b"), Item("c", ("a",)), Item("d", ("a", "b"), join="all_settled")]
        for graph_id in GRAPHS:
            self.commit(graph_id, "plan", plan, [], None)
        self.next_steps(salt)

    @rule(salt=salts)
    def update(self, salt):
        die, graph_id, model = self.pick(salt)
        fresh = [f"w{next(self.serials)}" for _ in range(die.choice([0, 1, 1, 2, 3]))]

        def some_name():
            return any_of(die, fresh if die.random() < 0.15 else model.work)

        added = [
            Item(
                some_name() if die.random() < 0.04 else name,
                tuple(dict.fromkeys(some_name() for _ in range(die.choice([0, 0, 1, 1, 2])))),
                some_name() if die.random() < 0.2 else None,
                any_of(die, model.sessions) if model.sessions and die.random() < 0.3 else None,
                die.choice(["all_completed", "all_settled"]),
            )
            for name in fresh
        ]
        stops = [(some_name(), die.random() < 0.5) for _ in range(die.choice([0, 0, 0, 1, 2]))]
        finishes = len(model.claims) > 2 and die.random() < (0.03 if added else 0.3)
        content = added, stops, [any_of(die, model.claims)] if finishes else None
        key = f"k{next(self.serials)}"
        if model.updates and die.random() < 0.15:
            key = die.choice(list(model.updates))
            content = die.choice([content, model.updates[key][1]])
        self.commit(graph_id, key, *content)

    def commit(self, graph_id, key, added, stops, results):
        def act():
            row = self.store.commit_schedule_update(
                graph_id,
                [
                    Work(
                        i.name,
                        "a",
                        after=i.after,
                        replaces=i.replaces,
                        operator=i.operator,
                        join=i.join,
                    )
                    for i in added
                ],
                [Stop(name, cascade=cascade) for name, cascade in stops],
                None if results is None else Finish(results),
                key=key,
            )
            return row.revision, row.created

        self.compare(
            "update", lambda: self.models[graph_id].update(key, added, stops, results), act
        )

    @rule(salt=salts)
    def any_step(self, salt):
        die, graph_id, model = self.pick(salt)
        for step in die.choices(["provision", "claim", "begin", "cancel", "rearm", "report"], k=3):
            among = model.work if step in ("provision", "claim") else model.claims
            unended = [name for name in among if not model.has_ended(name)]
            self.take(die, graph_id, step, any_of(die, die.choice([among, unended or among])))

    @rule(salt=salts)
    def next_steps(self, salt):
        """Move work on, so that later commands meet records, routes and unlocked dependents."""
        die, graph_id, model = self.pick(salt)
        for _ in range(die.randint(2, 12)):
            begun = [name for name in model.claims if not model.has_ended(name)]
            names = [*begun, *filter(model.is_claimable, model.work)]
            if not names:
                self.commit(
                    graph_id, f"k{next(self.serials)}", [Item(f"w{next(self.serials)}")], [], None
                )
                continue
            name = die.choice(names)
            if name in model.claims:
                step = "begin" if model.claims[name].state == "claimed" else "report"
            else:
                step = "claim" if model.owner(name) in model.sessions else "provision"
            self.take(die, graph_id, step, name)

    def take(self, die, graph_id, step, name):
        model, store = self.models[graph_id], self.store
        revision = model.revision + (die.random() < 0.05)
        intent_id = recipe_id("intent", schemaVersion=1, graphId=graph_id, workId=name)
        if step == "provision":
            session = die.choice(["s1", "s2"])
            self.compare(
                step,
                lambda: model.provision(name, revision, session),
                lambda: attrgetter("session_id", "created")(
                    store.provision_operator(graph_id, name, revision, session_id=session)
                ),
            )
        elif step == "claim":
            ids = {
                field: "popular" if die.random() < 0.08 else str(next(self.serials))
                for field in ("turn_id", "run_id")
            }
            ids["prompt"] = die.choice("pq")
            self.compare(
                step,
                lambda: model.claim(name, revision, **ids),
                lambda: attrgetter("turn_id", "run_id", "created")(
                    store.claim_intent_at_schedule_revision(graph_id, name, revision, **ids)
                ),
            )
        elif step == "report":
            self.report(die, graph_id, name, intent_id)
        else:
            move = {
                "begin": store.begin_intent_execution,
                "rearm": store.rearm_intent,
                "cancel": lambda *where: store.cancel_intent_execution(*where, "enough"),
            }[step]
            self.compare(
                step,
                lambda: model.transition(step, name, revision),
                lambda: astuple(move(graph_id, intent_id, revision)),
                changed=lambda outcome: outcome[2],
            )

    def report(self, die, graph_id, name, intent_id):
        model = self.models[graph_id]
        current = model.claims[name].attempt if name in model.claims else 1
        attempt = max(1, current + die.choices([0, 1, -1], [10, 1, 1])[0])
        kinds = die.choices(
            ["emitted", "partial", *TERMINALS], [3, 2, 6, 1, 1, 1], k=die.randint(1, 2)
        )
        events = [(f"e{die.randrange(6)}", kind) for kind in kinds]
        reports = [RunEvent(event_id, kind, "text") for event_id, kind in events]
        self.compare(
            "report",
            lambda: model.report(name, attempt, events),
            lambda: [
                row.created
                for row in self.store.commit_runtime_events(graph_id, intent_id, attempt, reports)
            ],
            changed=any,
        )

    @rule(salt=salts)
    def wake_steps(self, salt):
        die, graph_id, model = self.pick(salt)
        store, wake_id = self.store, die.choice([*model.wakes, f"wake {next(self.serials)}"][-3:])
        for _ in range(die.randint(4, 12)):
            attempt_id, root = die.choice("12345"), die.choice(["one", "two"])
            wake, limit = model.wakes.get(wake_id), die.choice([None, None, 1, 2])
            current = [attempt_id, *(wake.attempts if wake else ())][-1]
            steps = {
                "claim_wake": (store.claim_supervisor_wake, (), {"root_session_id": root}),
                "begin_wake": (
                    store.begin_supervisor_wake_attempt,
                    (attempt_id,),
                    {"max_attempts": limit},
                ),
                "complete_wake": (
                    store.complete_supervisor_wake_attempt,
                    (die.choice([current, current, attempt_id]), die.choice(OUTCOMES)),
                    {},
                ),
                "exhaust_wake": (store.exhaust_supervisor_wake, (), {}),
            }
            step = die.choices(list(steps), [1, 3, 4, 2] if wake else [9, 1, 1, 1])[0]
            self.change_wake(graph_id, wake_id, step, *steps[step])

    def change_wake(self, graph_id, wake_id, step, method, arguments, options):
        reason = {"reason": "gave up"} if step == "exhaust_wake" else {}
        self.compare(
            step,
            lambda: getattr(self.models[graph_id], step)(wake_id, *arguments, *options.values()),
            lambda: attrgetter("status", "created")(
                method(graph_id, wake_id, *arguments, **options, **reason)
            ),
        )

    @rule(root=st.sampled_from(["one", "two"]), graph_ids=st.sampled_from([None, ["g"], ["h"]]))
    def supersede(self, root, graph_ids):
        self.compare(
            "supersede",
            lambda: sum(
                self.models[graph_id].supersede({root}) for graph_id in graph_ids or GRAPHS
            ),
            lambda: self.store.supersede_supervisor_wakes([root], "moved on", graph_ids=graph_ids),
            changed=bool,
        )

    @rule(clock_step=st.sampled_from([-50, 0, 10]))
    def reopen(self, clock_step):
        self.system.close()
        self.now = max(0, self.now + clock_step)
        self.open()
        self.seen["reopen"] += 1

    @invariant()
    def rows_and_views_match_the_model(self):
        for graph_id, model in self.models.items():
            view = self.system.graph(graph_id).view()
            assert self.live_views.setdefault((graph_id, view.position), view) == view
            check_view(view, model)
            check_rows(self.store, view, model)
            self.seen["route"] += bool(view.routes)

    def teardown(self):
        with self.system:
            for (graph_id, position), view in self.live_views.items():
                assert replay(self.system.log, graph_id, at=position) == view
            for graph_id in GRAPHS:
                self.seen["position"] += check_every_position(self.system.log, graph_id)


def any_of(die, names):
    return die.choice(list(names)) if names and die.random() < 0.97 else "nothing"


def check_view(view, model):
    assert view.schedule.revision == model.revision
    assert (view.schedule.finish is not None) == model.closed
    assert {work.work_id: work.status for work in view.schedule.work} == {
        name: model.status(name) for name in model.work
    }
    assert {row.work_id: row.deferred and row.deferred.reason for row in view.readiness.work} == {
        name: model.deferred(name) for name in model.work
    }
    assert set(view.readiness.runnable) == {
        name
        for name in model.work
        if model.is_claimable(name)
        or (
            name in model.claims
            and (model.status(name), model.claims[name].state) == ("requested", "claimed")
        )
    }
    records = [event for event in model.events() if event[2] != "partial"]
    assert sorted(records) == sorted(
        (r.work_id, r.runtime_event_id, r.terminal or "emitted") for r in view.records
    )
    assert view.omitted_partials == len(model.events()) - len(records)
    times = [record.emitted_at for record in sorted(view.records, key=attrgetter("position"))]
    assert times == sorted(times)
    owners = {operator.operator_id: operator.work_id for operator in view.operators}
    edges = [(owners[edge.from_operator_id], owners[edge.to_operator_id]) for edge in view.edges]
    assert sorted(edges) == sorted(model.edges)
    sources = {r.record_id: (r.work_id, r.runtime_event_id) for r in view.records}
    assert sorted(
        (*sources[r.source_record_id], owners[r.to_operator_id]) for r in view.routes
    ) == sorted(
        (name, event_id, target)
        for name, event_id, _ in records
        for source, target in model.edges
        if source == model.owner(name)
    )


def check_rows(store, view, model):
    graph_id = view.graph_id
    assert {
        row.work_id: row.session_id for row in store.list_provisions(graph_id)
    } == model.sessions
    terminals = {record.work_id: record.record_id for record in view.records if record.terminal}
    assert {
        row.work_id: (row.run_id, row.state, row.attempt, row.activation, row.input_record_ids)
        for row in store.list_claims(graph_id)
    } == {
        name: (
            claim.run_id,
            claim.state,
            claim.attempt,
            claim.terminal or ("running" if claim.attempt else None),
            tuple(terminals[source] for source in claim.inputs),
        )
        for name, claim in model.claims.items()
    }
    assert {
        row.wake_id: (row.status, {each.attempt_id: each.status for each in row.attempts})
        for row in store.list_supervisor_wakes(graph_id)
    } == {wake_id: (wake.status, wake.attempts) for wake_id, wake in model.wakes.items()}


def check_every_position(log, graph_id):
    """Folds that take one event at a time, and are read after each, against a fresh replay.

    A live view never stops inside a transaction, so this takes the folds that its actors wrap.
    """
    folds, count = [fold(graph_id) for fold in FOLDS], 0
    for frame in log.frames(graph_id):
        for position, event in enumerate(frame.events, frame.position):
            for fold in folds:
                fold.apply([replace(frame, position=position, events=[event])])
            view = assemble_view(*(fold.snapshot() for fold in folds))
            assert view == replay(log, graph_id, at=position)
            count += 1
    return count


def test_the_store_agrees_with_its_model(tmp_path):
    seen, paths = Counter(), (tmp_path / str(number) for number in itertools.count())

    @seed(int(os.environ.get("GRAPHFOLD_MACHINE_SEED", "1")))
    def machine():
        return StoreMachine(next(paths), seen)

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=int(os.environ.get("GRAPHFOLD_MACHINE_EXAMPLES", "15")),
            stateful_step_count=40,
            deadline=None,
            database=None,
            # Shrinking salts takes minutes, and makes nothing plainer.
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    # A run that never got far would agree with any model.
    assert {"update", "claim", "report", "route", "complete_wake", "reopen", "cycle"} <= set(+seen)
