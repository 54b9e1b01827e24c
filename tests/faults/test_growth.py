"""Cost follows change. These count bytes, loads, hashes and lines run, and bench/ has the times."""

import sys

import pytest
from support import PATIENCE

from graphfold.actors import Finish, System, Work
from graphfold.eventlog import EventLog, ids
from graphfold.projections import replay

NO_OP = {"no-op": lambda run: run.work_id}


@pytest.fixture
def calls_of(monkeypatch):
    """Watches a function, which still runs, and gives the list of its calls' arguments."""

    def watch(owner, name):
        calls, function = [], getattr(owner, name)

        def watched(*arguments, **keywords):
            calls.append(arguments)
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)
        return calls

    return watch


def run_all(graph, work):
    graph.schedule_update(work)
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"


def chat_turn(number):
    return Work(f"turn-{number}", "no-op", operator="turn-0" if number else None)


def loads_of(frame_reads):
    """The graphs that were read from their start, given the calls of `frame_pages`."""
    return [graph_id for _, graph_id, *after in frame_reads if not any(after)]


def lines_run_by(function, *arguments):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return lines


def test_a_supervisor_that_never_reads_its_view_builds_no_route(tmp_path, calls_of):
    hashed, turns = calls_of(ids, "route_id"), iter(range(10))

    def supervise(turn):
        if (number := next(turns, None)) is None:
            turn.schedule_update(finish=Finish(["side-9"]))
        else:
            side = Work(f"side-{number}", "no-op", after=[f"turn-{number}"])
            turn.schedule_update([chat_turn(number), side])

    with System(tmp_path, NO_OP, supervisor=supervise) as system:
        graph = system.graph("g")
        graph.reconcile_and_wait(PATIENCE)

        assert graph.is_closed
        assert hashed == []
        assert len(graph.view().routes) == len(hashed) == 10 * 10


def test_a_second_view_hashes_only_the_new_routes(tmp_path, calls_of):
    branches = [Work(f"branch-{number}", "no-op") for number in range(50)]
    with System(tmp_path, NO_OP) as system:
        graph = system.graph("g")
        run_all(graph, [*branches, Work("join", "no-op", after=[w.work_id for w in branches])])
        graph.view()
        run_all(graph, [Work("late", "no-op", after=["join"])])
        hashed = calls_of(ids, "route_id")

        view = graph.view()

        assert (len(view.routes), len(hashed)) == (51, 1)
        assert view == replay(system.log, "g")


def test_each_work_after_a_join_stores_no_more_per_item_as_it_grows(tmp_path):
    def crawl(run):
        for number in range(run.args):
            run.emit(number, key=str(number))

    def bytes_per_item(system, size):
        work = [
            Work("pages", "crawl", args=size),
            Work("first", "no-op", each="pages"),
            Work("second", "no-op", each="pages", after=["first"]),
        ]
        run_all(system.graph(f"g{size}"), work)
        assert len(system.graph(f"g{size}").output("second")) == size
        return sum(len(stored) for _, stored in system.log.stored_frames(f"g{size}")) / size

    with System(tmp_path, NO_OP | {"crawl": crawl}) as system:
        assert bytes_per_item(system, 200) <= 1.3 * bytes_per_item(system, 20)


def test_a_chain_of_replacements_loads_in_no_more_lines_per_item_as_it_grows(tmp_path):
    def lines_per_item(system, size):
        graph = system.graph(f"g{size}")
        for number in range(size):
            replaced = f"draft-{number - 1}" if number else None
            run_all(graph, [Work(f"draft-{number}", "no-op", replaces=replaced)])
        return lines_run_by(replay, system.log, graph.id) / size

    with System(tmp_path, NO_OP) as system:
        # No allowance: lines are counted exactly, and what a load costs once favours the longer.
        assert lines_per_item(system, 100) <= lines_per_item(system, 10)


def test_a_large_output_is_read_once_for_all_its_dependents(tmp_path, calls_of):
    agents = {"source": lambda run: ["row"] * 100_000, "reader": lambda run: "row" in run.prompt}
    readers = [Work(f"reader-{number}", "reader", after=["source"]) for number in range(50)]
    reads = calls_of(EventLog, "payload")
    with System(tmp_path, agents) as system:
        graph = system.graph("g")
        run_all(graph, [Work("source", "source")])
        reads.clear()

        run_all(graph, readers)

        assert sum(len(system.log.payload(*read[1:]) or b"") > 500_000 for read in reads[:]) == 1
        assert all(graph.output(reader.work_id) for reader in readers)


def test_a_shared_instruction_and_args_are_stored_once(tmp_path):
    instruction, args = "i" * 100_000, {"context": "a" * 100_000}
    agents = {"same": lambda run: (run.instruction, run.args) == (instruction, args)}
    items = [Work(f"item-{number}", "same", instruction, args) for number in range(60)]
    with System(tmp_path, agents) as system:
        run_all(system.graph("g"), items[:30])
    # Also for items that come later, one at a time, to a graph that has to load.
    with System(tmp_path, agents) as system:
        for item in items[30:]:
            run_all(system.graph("g"), [item])
        assert all(system.graph("g").output(item.work_id) for item in items)

    assert (tmp_path / "data.mdb").stat().st_size < 1_500_000


@pytest.mark.parametrize(("cache_events", "reloads"), [(None, False), (0, True)])
def test_a_long_chat_stays_in_memory_among_small_graphs_within_the_budget(
    tmp_path, calls_of, cache_events, reloads
):
    with System(tmp_path, NO_OP, cache_events=cache_events) as system:
        for graph_id in ("chat", "another chat"):
            run_all(system.graph(graph_id), [chat_turn(number) for number in range(150)])
        reads = calls_of(EventLog, "frame_pages")
        for number in range(200):
            assert not system.graph(f"other-{number}").is_closed

        run_all(system.graph("chat"), [chat_turn(150)])

        assert "other-199" in loads_of(reads)
        assert ("chat" in loads_of(reads)) == reloads


def test_recover_neither_loads_nor_writes_to_graphs_that_wait_for_people(tmp_path, calls_of):
    waiting = [f"waiting-{number}" for number in range(20)]
    with System(tmp_path, NO_OP) as system:
        for graph in map(system.graph, waiting):
            graph.schedule_update([Work("only", "no-op", approval=True)])

    with System(tmp_path, NO_OP) as system:
        position, reads = system.log.position, calls_of(EventLog, "frame_pages")

        assert sorted(system.recover()) == sorted(waiting)
        run_all(system.graph("new"), [Work("only", "no-op")])

        assert set(loads_of(reads)) == {"new"}
        assert {frame.graph_id for frame in system.log.frames(after=position)} == {"new"}
