"""Graphs on which a simple design costs more per item as they grow.

Each probe takes a `size`. One that also takes a `log` works on a copy of it.
"""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graphfold.actors import Finish, Graph, Stop, System, Work

from ..checks import expect
from ..engines.graphfold import AGENT, GRAPH_ID, NO_OP, expect_reconciled, work_of
from ..workloads import Workload, fan_out
from .watching import BYSTANDER, Bystander, bytes_in, copy_of, spending

# How often a probe repeats something that takes only milliseconds.
ROUNDS = 9
OTHER_GRAPHS = 130
SHARED_CHARS = 50_000


def supervisor(directory: Path, size: int) -> dict[str, float]:
    """Each turn adds a follow-up and a reader of it, so the routes grow with the square."""
    turns = iter(range(size // 2))

    def supervise(turn: Any) -> None:
        number = next(turns, None)
        if number is None:
            turn.schedule_update(finish=Finish([f"side-{size // 2 - 1}"]))
        else:
            side = Work(f"side-{number}", AGENT, after=[f"turn-{number}"])
            turn.schedule_update([_chat_turn(number), side])

    with System(directory, NO_OP, supervisor=supervise, max_supervisor_turns=size + 1) as system:
        graph = system.graph(GRAPH_ID)
        with spending() as spent:
            result = graph.reconcile_and_wait()
        expect("failures", dict(result.failures), {})
        expect("the supervisor finished the graph", graph.is_closed, True)
        _expect_outputs(graph, (f"side-{number}" for number in range(size // 2)))
    return {"cpu": spent.cpu_microseconds_per(size)}


def view_again(directory: Path, size: int) -> dict[str, float]:
    """A finished fan-out gains one item between views."""
    with System(directory, NO_OP) as system:
        graph = system.graph(GRAPH_ID)
        _run(graph, work_of(Workload(fan_out(size - 1))))
        costs: list[float] = []
        for number in range(1 + ROUNDS):
            _run(graph, [Work(f"late-{number}", AGENT, after=["join"])])
            with spending() as spent:
                routes = len(graph.view().routes)
            expect("routes", routes, size + number)
            costs.append(spent.cpu_microseconds_per(size))
    again = statistics.median(costs[1:])
    return {"cpu": again, "first_ms": costs[0] * size / 1000, "again_ms": again * size / 1000}


def each_after_join(directory: Path, size: int) -> dict[str, float]:
    """Every item of the second `each` work waits for all items of the first."""

    def crawl(run: Any) -> None:
        for number in range(size):
            run.emit(number, key=str(number))

    with System(directory, NO_OP | {"crawl": crawl}) as system:
        graph = system.graph(GRAPH_ID)
        work = [
            Work("pages", "crawl"),
            Work("first", AGENT, each="pages"),
            Work("second", AGENT, each="pages", after=["first"]),
        ]
        with spending() as spent:
            _run(graph, work)
        expect("items joined", len(graph.output("second")), size)
    return {"cpu": spent.cpu_microseconds_per(2 * size), "bytes": bytes_in(directory) / (2 * size)}


def replacements(directory: Path, size: int) -> dict[str, float]:
    """Each draft runs, and is then replaced by the next."""
    drafts = [f"draft-{number}" for number in range(size)]
    with System(directory, NO_OP) as system, spending() as writing:
        for draft, replaced in zip(drafts, [None, *drafts], strict=False):
            _run(system.graph(GRAPH_ID), [Work(draft, AGENT, replaces=replaced)])
    loads: list[float] = []
    for _ in range(ROUNDS):
        with System(directory, NO_OP) as system, spending() as loading:
            _expect_outputs(system.graph(GRAPH_ID), drafts[-1:])
        loads.append(loading.cpu_microseconds_per(size))
    return {"cpu": writing.cpu_microseconds_per(size), "load_cpu": statistics.median(loads)}


def large_output(directory: Path, size: int) -> dict[str, float]:
    """The output grows with its dependents, by 1 KB each. They read only their prompts."""
    rows = [{"row": number, "text": "x" * 80} for number in range(10 * size)]
    agents = {"source": lambda run: rows, AGENT: lambda run: rows[0]["text"] in run.prompt}
    readers = [Work(f"reader-{number}", AGENT, after=["source"]) for number in range(size)]
    with System(directory, agents) as system:
        graph = system.graph(GRAPH_ID)
        with spending() as spent:
            _run(graph, [Work("source", "source"), *readers])
        expect("prompts that quote it", sum(graph.output(work.work_id) for work in readers), size)
    return {"cpu": spent.cpu_microseconds_per(size)}


def shared_content(directory: Path, size: int) -> dict[str, float]:
    """All items have the same long instruction and the same long `args`."""
    instruction, args = "i" * SHARED_CHARS, {"context": "a" * SHARED_CHARS}
    agents = {AGENT: lambda run: (run.instruction, run.args) == (instruction, args)}
    items = [Work(f"item-{number}", AGENT, instruction, args) for number in range(size)]
    with System(directory, agents) as system:
        graph = system.graph(GRAPH_ID)
        with spending() as spent:
            _run(graph, items)
        expect("items that got both", sum(graph.output(work.work_id) for work in items), size)
    return {"cpu": spent.cpu_microseconds_per(size), "bytes": bytes_in(directory) / size}


def write_chat(directory: Path, size: int) -> dict[str, float]:
    with System(directory, NO_OP) as system:
        _run(system.graph(GRAPH_ID), [_chat_turn(number) for number in range(size)])
        for number in range(OTHER_GRAPHS):
            _run(system.graph(f"other-{number}"), [Work("only", AGENT)])
    return {}


def long_chat(directory: Path, size: int, log: str) -> dict[str, float]:
    """One more turn of a chat, each time after all the other graphs were read."""
    costs: list[float] = []
    with System(copy_of(log, directory), NO_OP) as system:
        chat = system.graph(GRAPH_ID)
        for number in range(size, size + 1 + ROUNDS):
            for other in range(OTHER_GRAPHS):
                _expect_outputs(system.graph(f"other-{other}"), ["only"])
            with spending() as spent:
                _run(chat, [_chat_turn(number)])
                _expect_outputs(chat, [f"turn-{number}"])
            costs.append(spent.cpu_microseconds_per(1))
    # The first turn loads the chat. A mean, so that an occasional reload would count.
    return {"cpu": statistics.mean(costs[1:])}


def recover_waiting(directory: Path, size: int, log: str) -> dict[str, float]:
    """From the call of `recover()` until a new graph has run its one item."""
    with System(copy_of(log, directory), NO_OP) as system:
        with spending() as spent:
            recovered = system.recover()
            _run(system.graph(GRAPH_ID), [Work("only", AGENT)])
        expect("graphs recovered", len(recovered), size)
        _expect_outputs(system.graph(GRAPH_ID), ["only"])
    return {"cpu": spent.cpu_microseconds_per(size), "ms": spent.milliseconds}


def cold_load(directory: Path, size: int, log: str) -> dict[str, float]:
    """A finished fan-out that is not in memory gets one more item, and is then viewed."""
    bystander = Bystander()
    with (
        System(copy_of(log, directory), NO_OP | {BYSTANDER: bystander}) as system,
        bystander.running_in(system),
    ):
        graph = system.graph(GRAPH_ID)
        with spending() as loading:
            _run(graph, [Work("late", AGENT, after=["join"])])
            _expect_outputs(graph, ["late"])
        with spending() as viewing:
            view = graph.view()
        expect("items", len(view.schedule.work), size + 1)
    return {
        "cpu": loading.cpu_microseconds_per(size) + viewing.cpu_microseconds_per(size),
        "stall": bystander.stall_milliseconds(loading),
        "view_stall": bystander.stall_milliseconds(viewing),
    }


def cascade(directory: Path, size: int) -> dict[str, float]:
    """A binary tree whose root waits for approval is added, and then stopped from the root."""
    tree = [Work("0", AGENT, approval=True)]
    tree += [Work(str(n), AGENT, after=[str((n - 1) // 2)]) for n in range(1, size)]
    bystander = Bystander()
    with System(directory, NO_OP | {BYSTANDER: bystander}) as system, bystander.running_in(system):
        graph = system.graph(GRAPH_ID)

        def update(state: str, **change: Any) -> None:
            graph.schedule_update(**change)
            graph.reconcile_and_wait()
            expect("the last item's state", graph.work(tree[-1].work_id).state, state)

        with spending() as adding:
            update("pending", add_work=tree)
        with spending() as stopping:
            update("stopped", stop=[Stop("0", cascade=True)])
        expect("stopped", sum(row.state == "stopped" for row in graph.view().readiness.work), size)
    return {
        "cpu": stopping.cpu_microseconds_per(size),
        "over_adding": stopping.cpu / adding.cpu,
        "stall": bystander.stall_milliseconds(stopping),
        "adding_stall": bystander.stall_milliseconds(adding),
    }


def _chat_turn(number: int) -> Work:
    return Work(f"turn-{number}", AGENT, operator="turn-0" if number else None)


def _run(graph: Graph, work: list[Work]) -> None:
    graph.schedule_update(work)
    expect_reconciled(graph.reconcile_and_wait())


def _expect_outputs(graph: Graph, work_ids: Iterable[str]) -> None:
    for work_id in work_ids:
        expect("an output", graph.output(work_id), work_id)
