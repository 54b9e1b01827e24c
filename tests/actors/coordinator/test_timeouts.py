import asyncio
import threading

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import Clock, drive, events_of, reasons, until_cancelled

from graphfold.actors import Agent, Retry, Stop, Work
from graphfold.actors.executors.local import LocalExecutor

# Long enough that an agent has started by then, even on a busy machine.
TIMEOUT = 0.5


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def test_a_timed_out_thread_is_told_and_its_late_words_are_refused(open_system):
    def slow(run):
        if run.attempt > 1:
            return "in time"
        run.cancelled.wait(PATIENCE)
        run.emit("late record")
        run.note("cost of the lost call")
        return "late"

    graph = open_system({"a": slow}, stop_grace=PATIENCE).graph("g")
    retry = Retry(2, delay=1000, max_delay=1000)
    graph.schedule_update(add_work=[Work("w", "a", timeout=TIMEOUT, retry=retry)])
    assert wait_for(graph, "attempt_rearmed").value["cause"] == "timeout"
    assert graph.work("w").error.type == "TimeoutError"

    graph = open_system({"a": slow}, clock=Clock(1000)).graph("g")
    assert drive(graph).status == "reconciled"
    assert graph.output("w") == "in time"
    assert events_of(graph, "emitted") == []
    assert graph.work("w").notes == ["cost of the lost call"]


def test_an_async_attempt_is_cancelled_and_cleans_up_before_the_next(open_system):
    story = []

    async def slow(run):
        story.append(f"start {run.attempt}")
        try:
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            await asyncio.sleep(0.05)
            story.append(f"end {run.attempt} {run.cancelled.is_set()}")
        return "late"

    for _ in range(2):
        graph = open_system({"a": slow}, stop_grace=PATIENCE).graph("g")
        result = drive(graph, Work("w", "a", timeout=TIMEOUT, retry=Retry(2, delay=0)))
        assert result.failures["w"].type == "TimeoutError"
        assert story == ["start 1", "end 1 True", "start 2", "end 2 True"]


def test_waiting_for_a_slot_does_not_count_against_the_timeout(open_system):
    graph = open_system({"a": until_cancelled, "b": lambda run: 1}, max_concurrency=1).graph("g")
    result = drive(graph, Work("hog", "a", timeout=1.2), Work("queued", "b", timeout=1))
    assert list(result.failures) == ["hog"]


@pytest.mark.parametrize("limit", ["system", "agent"])
def test_a_stuck_thread_fails_its_work_and_starves_nothing(open_system, release, limit):
    threads, returned = [], threading.Event()

    def agent(run):
        if run.work_id == "stuck":
            threads.append(run.attempt)
            release.wait(PATIENCE)
            returned.set()
        return "done"

    agents = {"a": Agent(agent, max_concurrency=1 if limit == "agent" else None)}
    options = {"stop_grace": 0.05, "max_concurrency": 1 if limit == "system" else 8}
    graph = open_system(agents, **options).graph("g")
    result = drive(
        graph, Work("stuck", "a", timeout=TIMEOUT, retry=Retry(3, delay=0)), Work("next", "a")
    )
    assert "did not return" in result.failures["stuck"]
    assert graph.output("next") == "done"
    release.set()
    assert returned.wait(PATIENCE)
    drive(graph, Work("later", "a"))

    graph = open_system(agents, **options).graph("g")
    assert list(drive(graph).failures) == ["stuck"]
    assert threads == [1]
    with refused("no_output", "stuck"):
        graph.output("stuck")


def test_a_stuck_thread_cannot_answer_for_the_work_once_it_is_retried(open_system, release):
    runs, spoke = [], threading.Event()

    def agent(run):
        runs.append(run)
        if len(runs) > 1:
            release.set()
            spoke.wait(PATIENCE)
            return "fresh"
        release.wait(PATIENCE)
        run.emit("stale")
        spoke.set()
        return "stale"

    graph = open_system({"a": agent}, stop_grace=0.05).graph("g")
    assert drive(graph, Work("w", "a", timeout=TIMEOUT)).status == "failed"
    graph.retry("w")
    assert drive(graph).status == "reconciled"
    assert (graph.output("w"), events_of(graph, "emitted")) == ("fresh", [])


async def until_task_is_cancelled(run):
    run.note("started")
    await asyncio.sleep(PATIENCE)


@pytest.mark.parametrize("agent", [until_cancelled, until_task_is_cancelled])
def test_stopped_work_stays_stopped_and_is_never_retried(open_system, agent):
    graph = open_system({"a": agent}, stop_grace=PATIENCE).graph("g")
    work = [Work("w", "a", retry=Retry(3, delay=0)), Work("next", "a", after=["w"])]
    graph.schedule_update(add_work=work)
    wait_for(graph, "noted")
    graph.schedule_update(stop=[Stop("w", "no longer needed")])
    assert drive(graph).stops == {"w": "stopped"}

    graph = open_system({"a": agent}).graph("g")
    assert reasons(drive(graph, *work)) == {"next": "upstream_failed"}
    assert (graph.work("w").state, graph.work("w").attempts) == ("stopped", 1)
    with refused("no_output", "stopped"):
        graph.output("w")


def test_stopping_a_stuck_thread_or_a_pending_retry_ends_the_drive(open_system, release):
    def stuck(run):
        run.note("started")
        release.wait(PATIENCE * 2)

    graph = open_system({"stuck": stuck, "bad": lambda run: 1 / 0}, stop_grace=0.05).graph("g")
    retry = Retry(2, delay=1000, max_delay=1000)
    graph.schedule_update(add_work=[Work("s", "stuck"), Work("b", "bad", retry=retry)])
    wait_for(graph, "noted")
    wait_for(graph, "attempt_rearmed", "b")
    graph.schedule_update(stop=[Stop("s"), Stop("b")])
    assert drive(graph).status == "reconciled"
    assert [graph.work(work_id).state for work_id in "sb"] == ["stopped", "stopped"]


def test_a_woken_graph_does_not_rerun_work_beside_its_paused_attempt(open_system, release):
    story = []

    def agent(run):
        if run.work_id == "w":
            story.append(f"start {run.attempt}")
            run.note("started")
            release.wait(PATIENCE)
            story.append(f"end {run.attempt}")
        return run.attempt

    graph = open_system({"a": agent}, stop_grace=0.5).graph("g")
    graph.schedule_update(add_work=[Work("w", "a")])
    wait_for(graph, "noted")
    graph.stop()
    assert drive(graph).status == "cancelled"
    graph.wake()
    graph.schedule_update(add_work=[Work("other", "a")])
    wait_for(graph, "completed", "other")
    release.set()
    assert drive(graph).status == "reconciled"
    assert (story, graph.output("w")) == (["start 1", "end 1", "start 2", "end 2"], 2)


def test_a_reopened_log_does_not_rerun_work_beside_its_old_thread(open_system, release):
    story = []

    def agent(run):
        if run.work_id == "w":
            story.append(f"start {run.attempt}")
            run.note("started")
            release.wait(PATIENCE)
            story.append(f"end {run.attempt}")

    graph = open_system({"a": agent}, stop_grace=0.05).graph("g")
    graph.schedule_update(add_work=[Work("w", "a")])
    wait_for(graph, "noted")

    graph = open_system({"a": agent}).graph("g")
    graph.schedule_update(add_work=[Work("other", "a"), Work("last", "a", after=["other"])])
    wait_for(graph, "completed", "last")
    release.set()
    assert drive(graph).status == "reconciled"
    assert story == ["start 1", "end 1", "start 2", "end 2"]


def test_confirm_work_waits_for_a_person_after_a_timeout(open_system):
    work = Work("pay", "a", timeout=0.05, retry=Retry(3, delay=0), replay="confirm")
    for _ in range(2):
        graph = open_system({"a": until_cancelled}, stop_grace=PATIENCE).graph("g")
        assert reasons(drive(graph, work)) == {"pay": "replay_confirm_required"}
        assert graph.work("pay").attempts == 1
    graph.resolve("pay", output="paid", by="treasurer")
    assert (drive(graph).status, graph.output("pay")) == ("reconciled", "paid")


def test_confirm_work_whose_thread_is_stuck_can_still_be_resolved(open_system, release):
    agents = {"a": lambda run: release.wait(PATIENCE)}
    graph = open_system(agents, stop_grace=0.05).graph("g")
    result = drive(graph, Work("pay", "a", timeout=TIMEOUT, replay="confirm"))
    assert reasons(result) == {"pay": "replay_confirm_required"}
    assert "did not return" in graph.work("pay").error

    graph = open_system(agents).graph("g")
    graph.resolve("pay", output="paid", by="treasurer")
    assert (drive(graph).status, graph.output("pay")) == ("reconciled", "paid")


def test_a_confirmed_replay_never_runs_beside_the_stuck_thread(open_system, release):
    attempts = []

    def pay(run):
        attempts.append(run.attempt)
        run.note("started")
        release.wait(PATIENCE)

    graph = open_system({"a": pay}, stop_grace=0.02).graph("g")
    graph.schedule_update(add_work=[Work("pay", "a", replay="confirm")])
    wait_for(graph, "noted")

    graph = open_system({"a": pay}, stop_grace=0.02).graph("g")
    assert reasons(drive(graph)) == {"pay": "replay_confirm_required"}
    graph.confirm_replay("pay")
    assert drive(graph).status != "reconciled"
    assert attempts == [1]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_counts_from_the_agents_call(open_system, monkeypatch, is_async):
    async def quick(run):
        await asyncio.sleep(0.01)
        return run.cancelled.is_set()

    def slow_dispatch(executor, *args):
        threading.Timer(2 * TIMEOUT, dispatch, (executor, *args)).start()

    dispatch = LocalExecutor.run_claimed_intent
    monkeypatch.setattr(LocalExecutor, "run_claimed_intent", slow_dispatch)
    agent = quick if is_async else lambda run: run.cancelled.wait(0.01)
    graph = open_system({"a": agent}).graph("g")
    assert drive(graph, Work("w", "a", timeout=TIMEOUT)).failures == {}
    assert graph.output("w") is False


def test_a_result_that_came_in_time_is_kept_however_late_it_is_looked_at(open_system):
    class SlowToHandOver:
        """The agent has returned, and its result is held up until the timeout has fired."""

        def __init__(self, run, step):
            self.run = run

        def __enter__(self):
            pass

        def __exit__(self, *exc_info):
            assert self.run.cancelled.wait(PATIENCE)

    system = open_system({"a": lambda run: "in time"})
    system.wrap_runs(SlowToHandOver)
    graph = system.graph("g")
    assert drive(graph, Work("w", "a", timeout=TIMEOUT)).failures == {}
    assert (graph.output("w"), graph.work("w").attempts) == ("in time", 1)
