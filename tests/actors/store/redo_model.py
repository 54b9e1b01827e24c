"""A graph as a spreadsheet: every result follows from a formula and its inputs, from scratch.

It imports nothing of graphfold, and knows nothing of doubts or counts. It remembers only what each
run has read, and so can say which runs a change calls for.
"""

import random
from dataclasses import dataclass, field

FAILURES = ("failed", "blocked")
# Read with every failure, since that of an item does not come under the name of its `each` work.
ANY_FAILURE = "any"


@dataclass
class Cell:
    salt: int
    after: tuple = ()
    each: str | None = None
    flatten: bool = False
    join: str = "all_completed"
    calls: bool = False


@dataclass
class Result:
    state: str
    value: object = None
    emits: dict = field(default_factory=dict)
    # Of `each` work: key → the result of its item.
    items: dict | None = None


def formula(salt, read):
    """There are few values, so that other inputs often give the same one."""
    die = random.Random(repr((salt, read)))
    state = die.choices(["completed", "failed", "skipped"], [10, 1, 1])[0]
    emits = {key: die.randrange(2) for key in sorted(die.sample("abc", die.randrange(4)))}
    return Result(state, die.randrange(3) if state == "completed" else None, emits)


def reading(item, inputs, failures):
    return item, sorted((name, repr(value)) for name, value in inputs.items()), sorted(failures)


class Sheet:
    def __init__(self):
        self.cells = {}
        self.replaced_by = {}
        self.results = {}
        # What the standing run of each work read, and what it gave.
        self._runs = {}
        # The salts that a redo gave to single items and children.
        self._own_salts = {}
        self._must_run = self._may_run = None

    def latest(self, name):
        return self.latest(self.replaced_by[name]) if name in self.replaced_by else name

    def dependents(self, name):
        direct = [
            other
            for other, cell in self.cells.items()
            if name in [self.latest(each) for each in (*cell.after, cell.each) if each]
        ]
        return {*direct, *(further for other in direct for further in self.dependents(other))}

    def redo(self, name, salt):
        """With a salt of None the formula stays."""
        is_group = name in self.cells and self.cells[name].each
        for each in list(self._runs):
            if each == name or (is_group and each.startswith(f"{name}/")):
                del self._runs[each]
        if is_group:
            own = self._own_salts.items()
            self._own_salts = {k: v for k, v in own if not k.startswith(f"{name}/")}
        if salt is not None and name in self.cells:
            self.cells[name].salt = salt
        elif salt is not None:
            self._own_salts[name] = salt

    def recalculate(self):
        """The work that must run now, and the work that may."""
        self.results, self._must_run, self._may_run = {}, set(), set()
        for name in self.cells:
            self._result(name)
        return self._must_run, self._may_run | self._must_run

    def _result(self, name):
        name = self.latest(name)
        if name not in self.results:
            cell = self.cells[name]
            self.results[name] = (self._of_group if cell.each else self._of_work)(name, cell)
        return self.results[name]

    def _of_work(self, name, cell):
        inputs = {each: self._result(each) for each in cell.after}
        states = {result.state for result in inputs.values()}
        if states & set(FAILURES) and cell.join == "all_completed":
            # Nothing has taken back what it emitted.
            return Result("blocked", emits=self._runs[name][1].emits if name in self._runs else {})
        if states == {"skipped"}:
            self._runs.pop(name, None)
            return Result("skipped")
        values = {each: r.value for each, r in inputs.items() if r.value is not None}
        failed = [each for each, r in inputs.items() if r.state in FAILURES and r.items is None]
        if states & set(FAILURES):
            failed.append(ANY_FAILURE)
            self._may_run.add(name)  # The model does not tell one failure from another.
        read = reading(None, values, failed)
        return self._call(name, cell, read) if cell.calls else self._run(name, cell.salt, read)

    def _call(self, name, cell, read):
        child = f"{name}/call/child"
        if name not in self._runs or self._runs[name][0][0] != read:
            self._runs.pop(child, None)
            self._own_salts.pop(child, None)
        planned = formula(cell.salt, read).value
        result = self.results[child] = self._run(child, planned, reading(None, {}, []))
        if result.state == "failed" or name in self._may_run:
            self._may_run |= {name, child}
        return self._run(name, cell.salt, (read, result.state == "failed", result.value))

    def _of_group(self, name, cell):
        source = self._result(cell.each)
        if source.items is None:
            offers = source.emits
        elif cell.flatten:
            nested = source.items.items()
            offers = {f"{k}/{key}": v for k, item in nested for key, v in item.emits.items()}
        else:
            offers = source.value or {}
        items = {
            key: self._run(f"{name}/{key}", cell.salt, reading((key, value), {}, []))
            for key, value in offers.items()
        }
        self.results.update({f"{name}/{key}": item for key, item in items.items()})
        value = {key: item.value for key, item in items.items() if item.state == "completed"}
        is_cut_short = source.state in FAILURES and cell.join == "all_completed"
        if is_cut_short or any(item.state == "failed" for item in items.values()):
            return Result("blocked", value, items=items)
        if source.state == "skipped" and not items:
            return Result("skipped", items=items)
        return Result("completed", value, items=items)

    def _run(self, name, salt, read):
        if name not in self._runs or self._runs[name][0] != read:
            self._runs[name] = read, formula(self._own_salts.get(name, salt), read)
            self._must_run.add(name)
        return self._runs[name][1]
