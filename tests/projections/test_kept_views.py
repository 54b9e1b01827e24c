"""The projection actors keep their work between reads, and large graphs load aside."""

import threading

from support import PATIENCE

from graphfold.actors import System, Work
from graphfold.actors.store import loader
from graphfold.eventlog import ids
from graphfold.projections import replay


def fan_out(graph, items):
    names = [f"w{n}" for n in range(items)]
    graph.schedule_update([*(Work(name, "a") for name in names), Work("join", "a", after=names)])
    assert graph.reconcile_and_wait().status == "reconciled"


def test_a_second_view_hashes_only_the_new_routes(open_system, monkeypatch):
    system = open_system({"a": lambda run: run.attempt})
    graph = system.graph("g")
    fan_out(graph, 100)
    assert len(graph.view().routes) == 100
    hashed, route_id = [], ids.route_id
    monkeypatch.setattr(ids, "route_id", lambda *parts: hashed.append(parts) or route_id(*parts))
    # A new edge from an old record, and a new record over an old edge.
    graph.schedule_update([Work("more", "a", after=["w1"]), Work("again", operator="w2")])
    graph.reconcile_and_wait()
    view = graph.view()
    assert (len(view.routes), len(hashed)) == (102, 2)
    assert view == replay(system.log, "g")


def test_kept_rows_follow_a_redo_between_two_views(open_system):
    system = open_system({"a": lambda run: run.run_id})
    graph = system.graph("g")
    fan_out(graph, 3)
    before = graph.view()
    graph.redo("w0")
    graph.reconcile_and_wait()
    assert before != graph.view() == replay(system.log, "g")


def test_other_graphs_go_on_while_a_large_one_loads(log_path, monkeypatch):
    agents = {"a": lambda run: run.graph_id}
    with System(log_path, agents) as system:
        fan_out(system.graph("large"), 300)
    loading, proceed, load_graph = threading.Event(), threading.Event(), loader.load_graph

    def slow_load(*arguments, **options):
        loading.set()
        assert proceed.wait(PATIENCE)
        return load_graph(*arguments, **options)

    monkeypatch.setattr(loader, "load_graph", slow_load)
    with System(log_path, agents) as system:
        large = system.graph("large")
        adding = threading.Thread(
            target=large.schedule_update, args=([Work("last", "a", after=["join"])],)
        )
        adding.start()
        assert loading.wait(PATIENCE)
        fan_out(system.graph("small"), 2)
        assert system.graph("small").output("join") == "small"
        proceed.set()
        adding.join()
        assert large.reconcile_and_wait().status == "reconciled"
        assert large.output("last") == "large"
        assert large.view() == replay(system.log, "large")
