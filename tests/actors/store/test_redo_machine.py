"""Random growth, redos, new sources and reopenings of a real system, against redo_model.py.

GRAPHFOLD_MACHINE_EXAMPLES and GRAPHFOLD_MACHINE_SEED ask for a longer or another run.
"""

import itertools
import os
import random
from collections import Counter

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from redo_model import ANY_FAILURE, Cell, Sheet, formula, reading

from graphfold.actors import Skip, System, Work
from graphfold.eventlog import GraphError
from graphfold.projections import replay

MAX_CELLS = 10
salts = st.integers(0, 2**32)


class RedoMachine(RuleBasedStateMachine):
    def __init__(self, path, seen):
        super().__init__()
        self.path, self.seen = path, seen
        self.sheet = Sheet()
        self.serials = itertools.count()
        self.runs = set()
        self.open()

    def open(self):
        self.system = System(self.path, agents={"plain": self.agent})
        self.graph = self.system.graph("g")

    def agent(self, run):
        self.runs.add((run.work_id, run.run_id))
        inputs = {name: plain(value) for name, value in run.inputs.items()}
        after = self.sheet.cells[run.work_id].after if run.work_id in self.sheet.cells else ()
        failed = [name for name in after if name in run.failures and name not in inputs]
        if after and run.failures:
            failed.append(ANY_FAILURE)
        read = reading(None if run.key is None else (run.key, run.item), inputs, failed)
        if run.work_id in self.sheet.cells and self.sheet.cells[run.work_id].calls:
            child = Work("child", "plain", args=formula(run.args, read).value)
            try:
                read = read, False, run.call("call", child)
            except GraphError as error:
                assert error.reason == "child_failed"
                read = read, True, None
        result = formula(run.args, read)
        for key, value in result.emits.items():
            run.emit(value, key=key)
        if result.state == "skipped":
            raise Skip("not needed")
        if result.state == "failed":
            raise ValueError("no result")
        return result.value

    def die(self, salt):
        return random.Random(f"{salt} {next(self.serials)}")

    @initialize(salt=salts)
    def start(self, salt):
        for _ in range(4):
            self.add(salt)

    @rule(salt=salts)
    def add(self, salt):
        die, cells = self.die(salt), self.sheet.cells
        if len(cells) >= MAX_CELLS:
            return self.redo(salt)
        cell = Cell(die.randrange(100), join=die.choice(["all_completed", "all_settled"]))
        if cells and die.random() < 0.45:
            groups = [name for name in cells if cells[name].each]
            cell.each = die.choice([*list(cells)[-3:], *groups])
            cell.flatten = bool(cells[cell.each].each) and die.random() < 0.5
        else:
            cell.after = tuple(die.sample(list(cells), min(len(cells), die.choice([0, 1, 1, 2]))))
            cell.calls = die.random() < 0.25
        return self.submit(cell, priority=die.randrange(2))

    @rule(salt=salts)
    def replace_a_source(self, salt):
        """Only items follow a replacement, so it is of work that nothing else has read."""
        die, sheet = self.die(salt), self.sheet
        sources = [
            name
            for name, cell in sheet.cells.items()
            if not cell.each
            and name not in sheet.replaced_by
            and sheet.dependents(name)
            and all(sheet.cells[other].each for other in sheet.dependents(name))
        ]
        if sources:
            self.submit(Cell(die.randrange(100)), replaces=die.choice(sources))
            self.seen["replacement"] += 1

    @rule(salt=salts)
    def redo(self, salt):
        die, results = self.die(salt), self.sheet.results
        ended = [name for name, result in results.items() if result.state != "blocked"]
        name = die.choice([die.choice(ended), die.choice(ended), min(ended)])
        parent = results.get(name.removesuffix("/call/child"))
        if parent is not None and parent.state == "blocked":
            return
        new_salt = die.choice([None, die.randrange(100), die.randrange(100)])
        if new_salt is None and self.sheet.cells.get(name, Cell(0)).each:
            new_salt = self.sheet.cells[name].salt
        self.sheet.redo(name, new_salt)
        self.graph.redo(name, **({} if new_salt is None else {"args": new_salt}))
        ran = self.settle()
        kept = self.sheet.dependents(name) - ran
        self.seen["kept"] += any(not self.sheet.cells[other].each for other in kept)
        self.seen["spread"] += len(ran) > 1

    @rule()
    def reopen(self):
        self.system.close()
        self.open()
        self.settle()

    def submit(self, cell, replaces=None, priority=0):
        name = f"w{next(self.serials)}"
        self.sheet.cells[name] = cell
        if replaces is not None:
            self.sheet.replaced_by[replaces] = name
        shape = {key: getattr(cell, key) for key in ("after", "each", "flatten", "join")}
        work = Work(name, "plain", args=cell.salt, replaces=replaces, priority=priority, **shape)
        self.graph.schedule_update(add_work=[work])
        self.settle()

    def settle(self):
        """What ran is what the change called for, once each, and every result is the model's."""
        self.graph.reconcile_and_wait(timeout=60)
        ran, self.runs = Counter(name for name, _ in self.runs), set()
        must_run, may_run = self.sheet.recalculate()
        assert must_run <= set(ran) <= may_run
        assert set(ran.values()) <= {1}
        states = {row.work_id: row.state for row in self.graph.view().readiness.work}
        for name, result in self.sheet.results.items():
            if result.state == "blocked":
                assert states[name] in ("pending", "failed"), name
            else:
                assert states[name] == result.state, name
            if result.state == "completed":
                assert repr(plain(self.graph.output(name))) == repr(result.value), name
            self.seen[result.state] += 1
        self.seen["flattened"] += any(name.count("/") > 1 and name[-2] == "/" for name in ran)
        self.seen["child"] += any(name.endswith("/child") for name in ran)
        return set(ran)

    def teardown(self):
        with self.system:
            assert replay(self.system.log, "g") == self.graph.view()


def plain(value):
    return value if isinstance(value, int) else dict(value)


def test_a_change_runs_what_it_must_and_nothing_else(tmp_path):
    seen, paths = Counter(), (tmp_path / str(number) for number in itertools.count())

    @seed(int(os.environ.get("GRAPHFOLD_MACHINE_SEED", "1")))
    def machine():
        return RedoMachine(next(paths), seen)

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=int(os.environ.get("GRAPHFOLD_MACHINE_EXAMPLES", "10")),
            stateful_step_count=25,
            deadline=None,
            database=None,
            # Shrinking salts takes minutes, and makes nothing plainer.
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    # A run that never got far would agree with any model.
    met = {"kept", "spread", "replacement", "flattened", "child", "blocked", "skipped", "failed"}
    assert met <= set(+seen)
