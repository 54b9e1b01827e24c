"""Inner names, idempotency keys, streamed text, redos of unfinished steps, and typed steps."""

import asyncio
import json
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import pytest
from support import PATIENCE, refused, wait_for
from support.audit import cli
from support.hosting import Clock, drive, events_of, reasons

from graphfold.actors import Retry, Run, StepFailed, System, Work, command
from graphfold.projections import verify


def test_each_outer_step_has_its_own_inner_names(open_system):
    def agent(run):
        def tool(amount):
            return run.step("pay", lambda: [run.current_step, amount])

        return [run.step(f"call-{amount}", tool, amount) for amount in (1, 2)]

    graph = open_system({"a": agent}).graph("g")
    drive(graph, Work("w", "a"))
    assert graph.output("w") == [["call-1/pay", 1], ["call-2/pay", 2]]
    graph.redo("w", from_step="call-2")
    drive(graph)
    names = [event.value["name"] for event in events_of(graph, "step_ended")]
    assert names == ["call-1/pay", "call-1", *["call-2/pay", "call-2"] * 2]


def test_a_budget_holds_back_the_steps_within_a_confirm_step(open_system):
    def agent(run):
        def loop():
            for turn in range(9):
                run.step(f"model-{turn}", lambda: run.spend(usd=1))

        run.step("outer", loop, replay="confirm")

    graph = open_system({"a": agent}).graph("g")
    graph.set_budget(usd=2)
    assert reasons(drive(graph, Work("w", "a"))) == {"w": "replay_confirm_required"}
    assert graph.usage() == {"usd": 2}


def test_only_a_redo_changes_an_idempotency_key(tmp_path):
    keys = []

    def agent(run):
        keys.append(run.idempotency_key)
        for name in "ab":
            run.step(name, lambda: (keys.append(run.idempotency_key), 1 / 0), retry=Retry(1))

    def keys_of(path, graph_id, work_id, act=lambda graph: None):
        keys.clear()
        with System(tmp_path / path, {"a": agent}) as system:
            graph = system.graph(graph_id)
            act(graph)
            drive(graph, Work(work_id, "a", approval=path == "original"))
        return tuple(keys)

    assert keys_of("original", "g", "w") == ()
    cli("backup", tmp_path / "original", tmp_path / "restored")
    first = keys_of("original", "g", "w", lambda graph: graph.approve("w"))
    assert keys_of("original", "g", "w", lambda graph: graph.retry("w")) == first
    keys.clear()
    with System(tmp_path / "restored", {"a": agent}) as system:
        system.graph("g").approve("w")
        drive(system.graph("g"))
    assert tuple(keys) == first
    others = [keys_of("other", *ids) for ids in ("gw", "gx", "hw")]
    others.append(keys_of("other", "g", "w", lambda graph: graph.redo("w")))
    assert len({key for each in (first, *others) for key in each}) == 10


def test_a_program_gets_the_idempotency_key(open_system):
    program = command(["printenv", "GRAPHFOLD_IDEMPOTENCY_KEY"])
    graph = open_system({"a": lambda run: program(run) == run.idempotency_key + "\n"}).graph("g")
    drive(graph, Work("w", "a"))
    assert graph.output("w") is True


def shown_to_a_subscriber(graph):
    shown = {}
    for event in events_of(graph):
        if event.kind == "partial":
            shown[event.position] = event.value
        elif event.kind == "retracted":
            for position in event.value["positions"]:
                del shown[position]
    return "".join(shown.values())


def test_streamed_text_is_that_of_finished_steps_and_of_the_current_try(open_system):
    tries = []

    def agent(run):
        def say(text, fails=0):
            tries.append(text)
            run.emit(text, partial=True)
            if tries.count(text) <= fails:
                run.emit("and then", partial=True)
                raise ConnectionError

        run.emit("Hello. ", partial=True)
        run.step("ask", say, "I will ask. ", 1, retry=Retry(2, delay=0))
        run.wait("go")
        run.step("tell", say, "Approved. ", 1)
        run.emit(f"Bye {run.attempt}.", partial=True)
        if run.attempt == 3:
            raise ConnectionError

    graph = open_system({"a": agent}).graph("g")
    drive(graph, Work("w", "a", retry=Retry(2, delay=0)))
    assert graph.streamed("w") == ["Hello. ", "I will ask. "]
    graph.send("w", "go")
    drive(graph)
    whole = "Hello. I will ask. Approved. Bye "
    assert "".join(graph.streamed("w")) == shown_to_a_subscriber(graph) == whole + "4."
    graph.redo("w", from_step="tell")
    drive(graph)
    assert "".join(graph.streamed("w")) == shown_to_a_subscriber(graph) == whole + "1."


def test_nothing_is_logged_after_a_wait_has_ended_the_attempt(open_system):
    async def agent(run):
        [answer] = await asyncio.gather(run.aio.wait("go"), return_exceptions=True)
        run.spend(usd=1)
        await run.emit(repr(answer), key="answer")

    graph = open_system({"a": agent, "item": lambda run: run.item}).graph("g")
    drive(graph, Work("w", "a"), Work("items", "item", each="w"))
    assert graph.usage() == {}
    graph.send("w", "go", 1)
    drive(graph)
    assert (dict(graph.output("items")), graph.usage()) == ({"answer": "1"}, {"usd": 1})


def test_a_drive_waits_for_a_sleep_beside_a_question(open_system):
    async def agent(run):
        async def remind():
            await run.aio.sleep("patience", 0.2)
            await run.aio.step("remind", str)

        await asyncio.gather(run.aio.wait("approve"), remind())

    graph = open_system({"a": agent}).graph("g")
    assert reasons(drive(graph, Work("w", "a"))) == {"w": "answer_required"}
    assert graph.work("w").steps == ["remind"]


def test_a_redo_may_start_from_a_step_that_was_cut_short(open_system):
    paid = []

    async def agent(run):
        await run.aio.step("pay", paid.append, 1)
        await run.aio.step("render", asyncio.sleep, run.args)

    graph = open_system({"a": agent}).graph("g")
    assert drive(graph, Work("w", "a", args=PATIENCE, timeout=1)).status == "failed"
    with refused("step_not_found", "'rendr'"):
        graph.redo("w", from_step="rendr")
    graph.redo("w", args=0, timeout=timedelta(minutes=1), from_step="render")
    assert (drive(graph).status, paid) == ("reconciled", [1])


def test_an_answer_that_a_redo_would_drop_is_refused(open_system):
    agents = {"first": lambda run: run.wait("go"), "second": lambda run: run.wait("ok")}
    graph = open_system(agents).graph("g")
    graph.schedule_update([Work("a", "first"), Work("b", "second", after=["a"])])
    graph.send("a", "go", 1)
    graph.send("b", "ok", True)
    drive(graph)
    graph.redo("a")
    with refused("answer_too_early", "'b'"):
        graph.send("b", "ok", True)
    graph.send("a", "go", 2)
    assert reasons(drive(graph)) == {"b": "answer_required"}


def test_a_steps_start_and_duration_are_in_its_one_event(open_system):
    graph = open_system({"a": lambda run: run.step("s", asyncio.run, asyncio.sleep(0.05))}).graph(
        "g"
    )
    drive(graph, Work("w", "a"))
    (ended,) = [event for event in events_of(graph) if event.kind.startswith("step")]
    assert ended.value["took"] >= 0.05
    assert ended.value["started"] == pytest.approx(ended.time - ended.value["took"], abs=1e-3)


def test_durations_may_be_timedeltas(open_system):
    hour, clock = timedelta(hours=1), Clock()
    system = open_system(
        {"a": lambda run: run.wait("q", timeout=hour)}, clock=clock, stop_grace=hour
    )
    graph = system.graph("g")
    graph.schedule_update([Work("w", "a", timeout=hour, retry=Retry(2, hour, max_delay=2 * hour))])
    graph.reconcile_and_wait(hour)
    (question,), work = graph.questions(), graph.work("w")
    assert question.deadline - question.since == pytest.approx(3600)
    assert (work.timeout, work.retry) == (3600, Retry(2, 3600, max_delay=7200))
    with graph.subscribe() as events:
        assert events.get(hour) == wait_for(graph, "work_added")
    with refused("invalid_argument", "timeout"):
        graph.reconcile_and_wait(-hour)
    system.close(hour)


@dataclass
class Quote:
    price: int


@dataclass
class Offer(Quote):
    until: str


def test_a_step_refuses_its_type_before_the_call_and_a_changed_value_after():
    run, calls = Run.fake(), []
    with refused("invalid_argument", "'unreadable'"):
        run.step("unreadable", calls.append, 1, type=asyncio.Lock)
    assert calls == []
    with pytest.raises(StepFailed, match="Offer") as caught:
        run.step("narrowed", Offer, 1, "May", type=Quote)
    assert caught.value.fatal
    assert run.step("whole", lambda: {1: {b"x"}}, type=dict[int, set[bytes]]) == {1: {b"x"}}


def test_a_type_checker_sees_the_type(tmp_path):
    pytest.importorskip("pyright")
    calls = [
        'run.step("s", str, type=int)',
        'run.wait("w", type=list[int])',
        'run.input("i", int)',
        'await run.aio.step("s", str, type=int)',
        'await run.aio.wait("w", type=int)',
        'graph.output("w", int)',
        'await twin.output("w", int)',
        'run.step("s", str)',
        "plain(1, unit='m')",
        "await awaited('a')",
        "Shop().price(1)",
    ]
    for package in ("actors", "eventlog", "projections"):
        (tmp_path / "graphfold").mkdir(exist_ok=True)
        source = sys.modules[f"graphfold.{package}"].__path__[0]
        (tmp_path / "graphfold" / package).symlink_to(source)
    (tmp_path / "use.py").write_text(
        "from graphfold.actors import AsyncGraph, Graph, Run, step\n"
        "@step\ndef plain(size: int, *, unit: str) -> list[str]: ...\n"
        "@step(timeout=1)\nasync def awaited(url: str) -> bytes: ...\n"
        "class Shop:\n    @step\n    def price(self, item: int) -> float: ...\n"
        "async def use(run: Run, graph: Graph, twin: AsyncGraph):\n"
        + "".join(f"    reveal_type({call})\n" for call in calls)
        + "    print(plain('1', unit='m'), plain(1), await awaited(1))\n"
    )
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, "--outputjson"]
    done = subprocess.run([*command, "use.py"], cwd=tmp_path, capture_output=True, text=True)
    found = json.loads(done.stdout)["generalDiagnostics"]
    revealed = [each["message"].rpartition(" is ")[2].strip('"') for each in found[:-3]]
    assert revealed == ["int", "list[int]", *["int"] * 5, "Any", "list[str]", "bytes", "float"]
    rules = [each["rule"] for each in found[-3:]]
    assert rules == ["reportArgumentType", "reportCallIssue", "reportArgumentType"]


def test_a_questions_schema_is_stored_once_and_forgotten_with_its_work(open_system):
    choice = Literal["ann@example.com", "bo@example.com"]
    system = open_system({"a": lambda run: [run.wait(name, type=choice) for name in "xy"]})
    graph = system.graph("g")
    for name in "xy":
        drive(graph, Work("w", "a"))
        assert graph.questions()[0].schema == {"enum": ["ann@example.com", "bo@example.com"]}
        graph.send("w", name, "bo@example.com")
    drive(graph)
    assert len(events_of(graph, "schema_added")) == 1
    graph.forget("w")
    assert "example.com" not in cli("export", system.log.path).stdout + repr(events_of(graph))
    verify(system.log)


def test_a_question_beside_a_running_step_is_found_by_the_index(open_system):
    may_end = threading.Event()

    async def agent(run):
        await asyncio.gather(run.aio.wait("ok"), run.aio.step("long", may_end.wait, PATIENCE))

    system = open_system({"a": agent})
    graph = system.graph("g")
    graph.schedule_update([Work("w", "a")])
    wait_for(graph, "wait_opened")
    assert system.graph_ids(waiting="answer_required") == ["g"]
    assert "graphfold send" in cli("inbox", system.log.path).stdout
    graph.send("w", "ok")
    assert system.graph_ids(waiting="answer_required") == []
    may_end.set()
    drive(graph)
    verify(system.log)
