import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import drive, events_of, until_cancelled

from graphfold.actors import Work


def test_what_a_run_reports_is_seen_while_it_runs_and_outlives_a_kill(start_host, open_system):
    host = start_host("""
        def talk(run):
            run.emit("Th", partial=True)
            run.emit({"finding": 1})
            run.note({"tokens": 7})
            time.sleep(600)

        graph = System(LOG, {"talk": talk}).graph("g")
        graph.schedule_update(add_work=[Work("w", "talk"), Work("next", "talk", after=["w"])])
        print(next(event.position for event in graph.subscribe() if event.kind == "noted"))
        time.sleep(600)
    """)
    position = int(host.line())
    host.kill()

    def talk(run):
        run.note({"tokens": 9})
        return dict(run.inputs) or "whole"

    graph = open_system({"talk": talk}).graph("g")
    drive(graph)
    reports = [e for e in events_of(graph, work_id="w") if e.kind in ("partial", "emitted")]
    assert [(e.kind, e.value) for e in reports] == [("partial", "Th"), ("emitted", {"finding": 1})]
    assert wait_for(graph, "noted", after=position).value == {"tokens": 9}
    assert graph.work("w").notes == [{"tokens": 7}, {"tokens": 9}]
    assert graph.output("next") == {"w": "whole"}
    view = graph.view()
    # The emitted record and the result. Partials and notes are never routed.
    assert (len(view.routes), view.omitted_partials) == (2, 1)


def test_a_subscription_resumes_from_any_position_after_a_restart(open_system):
    def talk(run):
        for n in range(5):
            run.emit(n)

    system = open_system({"talk": talk})
    for work_id in "ab":
        for graph_id in ("g", "other"):
            drive(system.graph(graph_id), Work(work_id, "talk"))
    whole = events_of(system.graph("g"))
    assert {event.graph_id for event in whole} == {"g"}
    assert [event.time for event in whole] == sorted(event.time for event in whole)

    system = open_system({"talk": talk})
    resumed = [system.graph("g").subscribe(after=event.position) for event in whole]
    system.close()
    for seen, subscription in enumerate(resumed, 1):
        assert list(subscription) == whole[seen:]


def test_slow_and_broken_subscribers_affect_no_one(open_system):
    count = 3000

    def talk(run):
        for n in range(count):
            run.emit(n, partial=True)

    def values(subscription):
        return [event.value for event in subscription if event.kind == "partial"]

    def break_down(subscription):
        for _ in subscription:
            raise RuntimeError("a bug in the subscriber")

    system = open_system({"talk": talk})
    graph = system.graph("g")
    asleep = graph.subscribe()
    with ThreadPoolExecutor() as pool:
        broken = pool.submit(break_down, graph.subscribe())
        keen = pool.submit(values, graph.subscribe())
        try:
            assert drive(graph, Work("w", "talk")).status == "reconciled"
        finally:
            system.close()
    assert isinstance(broken.exception(), RuntimeError)
    assert keen.result() == values(asleep) == list(range(count))


def test_a_wait_for_an_event_ends_on_its_timeout_or_on_close(open_system):
    subscription = open_system({}).graph("quiet").subscribe()
    with pytest.raises(TimeoutError):
        subscription.get(0.01)
    closer = threading.Timer(0.05, subscription.close)
    closer.start()
    assert subscription.get(PATIENCE) is None


def test_a_value_is_stored_as_it_was_when_emitted(open_system):
    def talk(run):
        growing = []
        for n in range(3):
            growing.append(n)
            run.emit(growing)

    graph = open_system({"talk": talk}).graph("g")
    drive(graph, Work("w", "talk"))
    assert [event.value for event in events_of(graph, "emitted")] == [[0], [0, 1], [0, 1, 2]]


def test_a_bad_value_or_key_is_refused_in_the_agent(open_system):
    def talk(run):
        with refused("not_json", "'w'"):
            run.emit(object())
        with refused("not_json", "'w'"):
            run.note(float("nan"))
        with refused("invalid_id", "key"):
            run.emit(1, key=7)
        with refused("invalid_argument", "key"):
            run.emit(1, key="k", partial=True)
        return "went on"

    graph = open_system({"talk": talk}).graph("g")
    assert drive(graph, Work("w", "talk")).failures == {}
    assert graph.output("w") == "went on"


def test_a_run_that_has_ended_adds_nothing(open_system):
    runs = []
    graph = open_system({"keep": runs.append, "wait": until_cancelled}).graph("g")
    drive(graph, Work("w", "keep"))
    runs[0].emit("too late")
    drive(graph, Work("later", "keep"))
    assert events_of(graph, "emitted") == []
