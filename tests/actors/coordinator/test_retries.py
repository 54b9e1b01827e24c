import signal
import time

import pytest
from support import refused, wait_for
from support.hosting import Clock, drive, events_of, reasons, until_cancelled

from graphfold.actors import Fatal, Retry, RetryAfter, Work

HOUR = 3600


def raising(error):
    def agent(run):
        raise error

    return agent


def test_backoff_grows_up_to_its_cap_and_no_attempt_starts_early(open_system):
    starts = []

    def flaky(run):
        starts.append((run.attempt, run.run_id, time.time()))
        if run.attempt < 5:
            raise ConnectionError(f"reset {run.attempt}")
        return "through"

    graph = open_system({"flaky": flaky}).graph("g")
    result = drive(graph, Work("w", "flaky", retry=Retry(5, delay=0.01, factor=3, max_delay=0.1)))
    assert (result.status, result.failures, graph.output("w")) == ("reconciled", {}, "through")
    assert [start[:2] for start in starts] == [(n, graph.work("w").run_id) for n in range(1, 6)]
    setbacks = [event.value for event in events_of(graph, "attempt_rearmed")]
    assert [setback["delay"] for setback in setbacks] == pytest.approx([0.01, 0.03, 0.09, 0.1])
    for setback, (_, _, started) in zip(setbacks, starts[1:], strict=True):
        assert started >= setback["due"] - 0.002
    assert [setback["error"]["message"] for setback in setbacks] == [
        f"reset {n}" for n in range(1, 5)
    ]


@pytest.mark.parametrize(
    ("error", "retry"),
    [
        (ConnectionError("reset"), Retry(2, delay=HOUR, max_delay=HOUR)),
        (RetryAfter(HOUR), Retry(2, delay=0)),
    ],
)
def test_a_due_time_survives_restarts_and_holds_no_slot(open_system, error, retry):
    before = time.time()
    graph = open_system({"a": raising(error)}).graph("g")
    graph.schedule_update(add_work=[Work("w", "a", retry=retry)])
    wait_for(graph, "attempt_rearmed")
    due = graph.work("w").retry_at
    assert before + HOUR <= due <= time.time() + HOUR

    agents = {"a": lambda run: run.attempt}
    system = open_system(agents, max_concurrency=1, clock=Clock(HOUR / 2))
    assert system.recover() == ["g"]
    graph = system.graph("g")
    graph.schedule_update(add_work=[Work("other", "a")])
    wait_for(graph, "completed", "other")
    with pytest.raises(TimeoutError):
        graph.reconcile_and_wait(timeout=0.05)
    waiting = graph.work("w")
    assert (waiting.state, waiting.attempts, waiting.retry_at) == ("pending", 1, due)
    assert waiting.error.type == type(error).__name__

    graph = open_system(agents, clock=Clock(HOUR)).graph("g")
    assert drive(graph).status == "reconciled"
    assert (graph.output("w"), graph.work("w").error) == (2, None)


def test_the_default_cap_never_shortens_the_delay_that_was_asked_for(open_system):
    graph = open_system({"a": raising(ConnectionError())}).graph("g")
    graph.schedule_update(add_work=[Work("w", "a", retry=Retry(2, delay=HOUR))])
    assert wait_for(graph, "attempt_rearmed").value["delay"] == HOUR


def test_the_budget_counts_failures_across_restarts_but_not_interruptions(open_system):
    def agent(run):
        if run.attempt == 2:
            return until_cancelled(run)
        raise ValueError(f"attempt {run.attempt}")

    graph = open_system({"a": agent}).graph("g")
    graph.schedule_update(add_work=[Work("w", "a", retry=Retry(3, delay=0))])
    wait_for(graph, "noted")

    graph = open_system({"a": agent}).graph("g")
    error = drive(graph).failures["w"]
    assert (error.type, error.message) == ("ValueError", "attempt 4")
    assert "in agent" in error.traceback
    assert len(events_of(graph, "failed")) == 1


@pytest.mark.parametrize(
    ("error", "retry", "attempts"),
    [
        (Fatal("no such account"), Retry(5, delay=0), 1),
        (RetryAfter(0), Retry(3, delay=HOUR), 3),
        (RetryAfter(0), None, 1),
        (SystemExit(1), Retry(2, delay=0), 2),
        (KeyboardInterrupt(), Retry(2, delay=0), 2),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_failed_work_stays_failed_after_a_restart(open_system, error, retry, attempts, is_async):
    async def raise_async(run):
        raise error

    for _ in range(2):
        graph = open_system({"a": raise_async if is_async else raising(error)}).graph("g")
        result = drive(graph, Work("w", "a", retry=retry))
        assert (result.status, result.failures["w"].type) == ("failed", type(error).__name__)
        assert graph.work("w").attempts == attempts


def test_graph_retry_keeps_finished_work_and_unblocks_dependents(open_system):
    calls = []

    def step(run):
        calls.append(run.work_id)
        if run.work_id == "bad" and calls.count("bad") < 4:
            raise ValueError("not yet")
        return [run.work_id, *run.inputs.values()]

    graph = open_system({"step": step}).graph("g")
    result = drive(
        graph,
        Work("good", "step"),
        Work("bad", "step", after=["good"], retry=Retry(2, delay=0)),
        Work("last", "step", after=["bad"]),
    )
    assert (result.status, reasons(result)) == ("failed", {"last": "upstream_failed"})
    first_run_id = graph.work("bad").run_id
    for work_id in ("good", "last"):
        with refused("work_not_failed", work_id):
            graph.retry(work_id)

    graph = open_system({"step": step}).graph("g")
    graph.stop()
    graph.retry("bad", by="operator", reason="fixed the account")

    graph = open_system({"step": step}).graph("g")
    graph.wake()
    result = drive(graph)
    assert (result.status, result.failures) == ("reconciled", {})
    assert graph.output("last") == ["last", ["bad", ["good"]]]
    assert calls == ["good", "bad", "bad", "bad", "bad", "last"]
    assert graph.work("bad").run_id != first_run_id
    (retried,) = events_of(graph, "retried")
    assert retried.value == {"by": "operator", "reason": "fixed the account"}


def test_work_that_kills_its_host_ten_times_waits_for_a_person(start_host, open_system):
    host = start_host("""
        def crash(run):
            print(run.attempt, run.run_id)
            os.kill(os.getpid(), signal.SIGKILL)

        for _ in range(12):
            if os.fork() == 0:
                with System(LOG, {"a": crash}) as system:
                    graph = system.graph("g")
                    graph.schedule_update(add_work=[Work("w", "a")])
                    graph.reconcile_and_wait()
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    lines = host.output().splitlines()

    system = open_system({"a": lambda run: run.attempt})
    graph = system.graph("g")
    run_id = graph.work("w").run_id
    deaths = [line for n in range(1, 11) for line in (f"{n} {run_id}", str(-signal.SIGKILL))]
    assert lines == [*deaths, "0", "0"]
    assert reasons(drive(graph)) == {"w": "replay_confirm_required"}
    assert system.graph_ids(waiting="replay_confirm_required") == ["g"]
    graph.confirm_replay("w", by="operator")
    assert drive(graph).status == "reconciled"
    assert (graph.output("w"), graph.work("w").run_id) == (11, run_id)


def test_orderly_restarts_are_not_counted_as_deaths(open_system):
    position = 0
    for _ in range(11):
        graph = open_system({"a": until_cancelled}).graph("g")
        graph.schedule_update(add_work=[Work("w", "a")])
        graph.wake()
        position = wait_for(graph, "noted", after=position).position
    graph = open_system({"a": lambda run: run.attempt}).graph("g")
    assert drive(graph).status == "reconciled"
    assert graph.output("w") == 12
