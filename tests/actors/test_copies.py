"""A copy of a log repeats no confirm step or attempt that its original may have made."""

import asyncio
import itertools

import pytest
from support import refused
from support.audit import cli, cli_json, read_segments, verified, write_segments
from support.erasure import EVER, head_of
from support.hosting import drive, events_of, reasons

from graphfold.actors import ControlStore, System, Work
from graphfold.eventlog import events as ev
from graphfold.eventlog.errors import CorruptLog

HELD = "replay_confirm_required"


class Shop:
    """Agents whose effects are listed in `paid`, and copies of their log."""

    def __init__(self, folder):
        self.paid, self.system = [], None
        self.original = folder / "original"
        self._paths = (folder / f"copy-{number}" for number in itertools.count())

    def pay(self, run, name):
        return run.step(name, lambda: self.paid.append(name) or "receipt", replay="confirm")

    def open(self, path, **options):
        def twice(run):
            run.wait("go")
            run.step("look", lambda: "safe")
            return [self.pay(run, "first"), self.pay(run, "second")]

        def nested(run):
            run.wait("go")
            return run.step("tool", lambda: self.pay(run, "inner"))

        async def parallel(run):
            await run.aio.wait("go")
            steps = (run.aio.step(name, self.paid.append, name, replay="confirm") for name in "ab")
            await asyncio.gather(*steps)

        def parent(run):
            run.wait("go")
            for name in ("one", "two"):
                run.call(name, Work("child", "whole", replay="confirm"))

        def source(run):
            run.wait("go")
            run.emit(1, key="x")

        def submitter(run):
            run.wait("go")
            self.system.graph("other").schedule_update([Work("w", "whole", replay="confirm")])

        agents = {each.__name__: each for each in (twice, nested, parallel, parent, source)}
        agents |= {
            "submitter": submitter,
            "whole": lambda run: self.paid.append(run.work_id),
            "ask": lambda run: run.wait("go"),
            "flaky": lambda run: 1 / self.divisor,
        }
        self.system = System(path, agents, **options)
        return self.system

    def copy(self, source, how="backup"):
        path = next(self._paths)
        if how == "backup":
            cli("backup", source, path)
        else:
            cli("export", source, "-o", export := path.with_suffix(".jsonl"))
            cli("import", export, path)
        return path

    def copy_with(self, *work, how="backup", **options):
        """A copy from when that work had gone as far as it could by itself."""
        with self.open(self.original, **options) as system:
            drive(system.graph("g"), *work)
        return self.copy(self.original, how)


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path)
    yield shop
    verified(shop.system.log.path)


def go(system, work_id="w"):
    graph = system.graph("g")
    graph.send(work_id, "go")
    return graph, reasons(drive(graph))


@pytest.mark.parametrize("how", ["backup", "import"])
def test_it_waits_before_a_confirm_step_until_a_person_says_that_nothing_happened(shop, how):
    copy = shop.copy_with(Work("w", "twice"), how=how)
    with shop.open(copy) as system:
        graph, waiting = go(system)
        work = graph.work("w")
        assert (waiting, work.steps, work.interrupted_steps) == ({"w": HELD}, ["look"], ["first"])
    with shop.open(copy) as system:
        system.recover()
        assert (system.graph_ids(waiting=HELD), shop.paid) == (["g"], [])
        system.graph("g").confirm_replay("w")
        assert drive(system.graph("g")).status == "reconciled"
    assert shop.paid == ["first", "second"]


def test_a_resolve_records_one_step_and_the_next_waits_too(shop):
    with shop.open(shop.copy_with(Work("w", "twice"))) as system:
        graph, _ = go(system)
        graph.resolve("w", "from the bank", step="first")
        assert reasons(drive(graph)) == {"w": HELD}
        assert graph.work("w").interrupted_steps == ["second"]
        graph.confirm_replay("w")
        drive(graph)
        assert (graph.output("w"), shop.paid) == (["from the bank", "receipt"], ["second"])


@pytest.mark.parametrize(("agent", "held"), [("nested", ["tool/inner"]), ("parallel", ["a", "b"])])
def test_inner_and_parallel_steps_wait(shop, agent, held):
    with shop.open(shop.copy_with(Work("w", agent))) as system:
        graph, waiting = go(system)
        assert (waiting, graph.work("w").interrupted_steps, shop.paid) == ({"w": HELD}, held, [])
        graph.resolve("w", None, step=held[0])
        drive(graph)
        if held[1:]:
            graph.confirm_replay("w")
        assert (drive(graph).status, shop.paid) == ("reconciled", held[1:])


def test_confirm_work_waits_before_its_attempt(shop):
    later = [Work(name, "whole", after=["w"], replay="confirm") for name in ("ran", "did not")]
    copy = shop.copy_with(Work("w", "ask"), *later, Work("safe", "whole", after=["w"]))
    with shop.open(copy) as system:
        graph, waiting = go(system)
        assert (waiting, shop.paid) == ({"ran": HELD, "did not": HELD}, ["safe"])
        graph.resolve("ran", "done")
        graph.confirm_replay("did not")
        assert (drive(graph).status, shop.paid) == ("reconciled", ["safe", "did not"])


def test_a_host_with_its_own_runtime_is_not_given_the_attempt(shop):
    copy = shop.copy_with(Work("w", "whole", replay="confirm"), max_new_activations=0)
    with ControlStore.open(copy) as store:
        store.provision_operator("g", "w", 1)
        intent_id = store.claim_intent_at_schedule_revision("g", "w", 1).intent_id
        assert not store.begin_intent_execution("g", intent_id, 1).changed
        with refused("work_not_runnable", HELD):
            store.begin_intent_execution("g", intent_id, 1)
        store.confirm_replay("g", "w")
        assert store.begin_intent_execution("g", intent_id, 1).changed


@pytest.mark.parametrize("is_parent_confirmed", [False, True])
def test_children_that_the_original_may_have_called_wait(shop, is_parent_confirmed):
    with shop.open(shop.copy_with(Work("w", "parent"))) as system:
        graph, waiting = go(system)
        assert (waiting["w/one/child"], shop.paid) == (HELD, [])
        if is_parent_confirmed:
            graph.confirm_replay("w")
        graph.confirm_replay("w/one/child")
        assert reasons(drive(graph)).get("w/two/child") == (None if is_parent_confirmed else HELD)
        assert len(shop.paid) == 1 + is_parent_confirmed


def test_items_that_the_original_may_have_added_wait(shop):
    copy = shop.copy_with(Work("w", "source"), Work("all", "whole", each="w", replay="confirm"))
    with shop.open(copy) as system:
        graph, waiting = go(system)
        assert (waiting["all/x"], shop.paid) == (HELD, [])
        graph.confirm_replay("all/x")
        assert (drive(graph).status, shop.paid) == ("reconciled", ["all/x"])


def test_work_that_such_a_run_adds_to_another_graph_waits(shop):
    with shop.open(shop.copy_with(Work("w", "submitter"))) as system:
        go(system)
        assert (reasons(drive(system.graph("other"))), shop.paid) == ({"w": HELD}, [])


def test_work_that_the_supervisor_adds_waits_until_all_is_confirmed(shop):
    def supervisor(turn):
        rows = shop.system.graph("g").list_work().work
        done = {row.work_id for row in rows if row.state == "completed"}
        for before, name in (("w", "refund"), ("refund", "bonus")):
            if before in done:
                turn.schedule_update([Work(name, "whole", replay="confirm")])

    copy = shop.copy_with(Work("w", "ask"), supervisor=supervisor)
    with shop.open(copy, supervisor=supervisor) as system:
        graph, waiting = go(system)
        assert (waiting, shop.paid) == ({"refund": HELD}, [])
        graph.confirm_replay("refund")
        assert (drive(graph).status, shop.paid) == ("reconciled", ["refund", "bonus"])


def test_work_behind_a_failure_waits_since_the_original_may_have_retried_it(shop):
    shop.divisor = 0
    copy = shop.copy_with(Work("a", "flaky"), Work("w", "whole", after=["a"], replay="confirm"))
    shop.divisor = 1
    with shop.open(copy) as system:
        system.graph("g").retry("a")
        assert (reasons(drive(system.graph("g"))), shop.paid) == ({"w": HELD}, [])


def test_new_work_and_a_redo_do_not_wait(shop):
    copy = shop.copy_with(Work("done", "whole", replay="confirm"), Work("w", "twice"))
    with shop.open(copy) as system:
        graph, _ = go(system)
        graph.resolve("w", "settled by hand")
        with refused("work_not_interrupted"):
            graph.confirm_replay("w")
        for name in ("done", "w"):
            graph.redo(name)
        for each in (graph, system.graph("new")):
            drive(each, Work("new", "whole", replay="confirm"))
        assert go(system)[1] == {}
    assert sorted(shop.paid) == ["done", "done", "first", "new", "new", "second"]


def test_a_copy_of_a_copy_waits_again_and_a_compaction_changes_nothing(shop):
    first = shop.copy_with(Work("w", "twice"))
    untouched = shop.copy(first)
    with shop.open(first) as system:
        system.graph("g").confirm_replay("w")
        second = shop.copy(first, "import")
        cli("compact", first)
        assert go(system)[1] == {}
    for path in (second, untouched):
        cli("compact", path)
        with shop.open(path) as system:
            assert go(system)[1] == {"w": HELD}
    assert shop.paid == ["first", "second"]


def test_the_original_does_not_wait(shop):
    shop.copy_with(Work("w", "twice"))
    with shop.open(shop.original) as system:
        assert (go(system)[1], shop.paid) == ({}, ["first", "second"])


def test_opening_and_reading_a_copy_leave_its_head(shop):
    copy = shop.copy_with(Work("w", "twice"))
    with shop.open(copy) as system:
        system.recover()
        graph = system.graph("g")
        assert reasons(drive(graph)) == {"w": "answer_required"}
        with refused("work_not_found"):
            graph.approve("typo")
        assert not graph.schedule_update([Work("w", "twice")]).created
        assert not events_of(graph, "copied")
    assert head_of(copy) == head_of(shop.original)
    assert "copy      of another log" in cli("verify", copy).stdout
    assert "copy  " not in cli("verify", shop.original).stdout


def test_the_history_says_why_it_waited(shop, tmp_path):
    copy = shop.copy_with(Work("w", "twice"))
    with shop.open(copy) as system:
        go(system)
    for command in (["why", copy, "-g", "g", "w"], ["inbox", copy]):
        assert "this log is a copy" in cli(*command).stdout
    (waiting,) = cli_json("inbox", copy)["graphs"][0]["work"]
    assert any("--step first" in command for command in waiting["commands"])
    cli("report", copy, "-g", "g", "-o", tmp_path / "page")
    assert "The log is a copy" in (tmp_path / "page").read_text()


def test_verify_refuses_a_confirm_step_that_was_not_held(shop, tmp_path):
    copy = shop.copy_with(Work("w", "twice"))
    with shop.open(copy) as system:
        go(system)
    segments = read_segments(copy)
    for segment in segments:
        segment.events = [
            ev.StepBegun3(e.work_id, e.attempt, e.name, e.origin) if type(e) is ev.StepHeld else e
            for e in segment.events
        ]
    with pytest.raises(CorruptLog, match="an original log may have run it"):
        verified(write_segments(tmp_path / "forged", segments))


def test_work_can_be_confirmed_before_it_has_a_claim(shop):
    copy = shop.copy_with(Work("w", "ask"), Work("later", "whole", after=["w"], replay="confirm"))
    with shop.open(copy) as system:
        system.graph("g").confirm_replay("later", by="on-call")
        assert (go(system)[1], shop.paid) == ({}, ["later"])
    assert "on-call" in cli("why", copy, "-g", "g", "later").stdout
    cli("report", copy, "-g", "g", "-o", page := copy.with_suffix(".html"))
    assert "Replay confirmed" in page.read_text()


def test_an_export_is_imported_though_all_events_of_its_format_were_pruned(shop):
    with shop.open(shop.original) as system:
        drive(system.graph("g"), Work("w", "twice"))
        go(system)
        assert (system.prune(EVER), system.log.format) == (["g"], 3)
    assert head_of(shop.copy(shop.original, "import")) == head_of(shop.original)
