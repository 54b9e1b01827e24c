"""Which failures stand, which run again, and what the agent sees of them."""

import asyncio
import errno
import pickle
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import Clock, drive, events_of, reasons
from support.world import World

from graphfold.actors import Fatal, Retry, RetryAfter, Run, StepFailed, Work

AT_ONCE = Retry(3, delay=0)


@pytest.fixture
def run_agent(open_system):
    def run_(agent, others=None, **options):
        graph = open_system({"a": agent, **(others or {})}).graph("g")
        return graph, drive(graph, Work("w", "a", **options))

    return run_


@pytest.mark.parametrize("undo_in", ["its own task", "new tasks"])
def test_a_failure_that_escapes_after_an_undo_fails_the_work_for_good(run_agent, undo_in):
    world = World("pay")

    async def agent(run):
        steps = [run.aio.step(name, world, name) for name in ("book", "pay")]
        error = (await asyncio.gather(*steps, return_exceptions=True))[1]
        if isinstance(error, Exception):
            undo = run.aio.step("unbook", world, "unbook")
            await (undo if undo_in == "its own task" else asyncio.gather(undo))
            raise error

    graph, result = run_agent(agent, retry=AT_ONCE)
    assert "'pay' stands" in result.failures["w"] and "redo" in result.failures["w"]
    assert world.calls == {"book": 1, "pay": 1, "unbook": 1}
    assert [event.value["name"] for event in events_of(graph, "failure_stands")] == ["pay"]


@pytest.mark.parametrize("how", ["gather", "collected", "task group", "semaphore", "threads"])
def test_a_failure_runs_again_though_its_siblings_carried_on(run_agent, how):
    world, names = World("b"), "abcd"

    async def in_tasks(run):
        slots = asyncio.Semaphore(1 if how == "semaphore" else 4)

        async def branch(name):
            async with slots:
                return [await run.aio.step(each, world, each) for each in (name, name * 2)]

        if how == "task group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(branch(name)) for name in names]
            return [task.result() for task in tasks]
        found = await asyncio.gather(*map(branch, names), return_exceptions=how == "collected")
        for each in found:
            if isinstance(each, Exception):
                raise each
        return found

    def in_threads(run):
        def branch(name):
            return [run.step(each, world, each) for each in (name, name * 2)]

        with ThreadPoolExecutor(2) as pool:
            return [future.result() for future in [pool.submit(branch, name) for name in names]]

    graph, _ = run_agent(in_threads if how == "threads" else in_tasks, retry=AT_ONCE)
    assert graph.output("w") == [[name, name * 2] for name in names]
    assert world.calls == Counter([*names, *(name * 2 for name in names), "b"])


def test_a_failure_that_a_sibling_swallowed_stands(run_agent):
    world, caught = World("a", "b"), asyncio.Event()

    async def agent(run):
        async def optional():
            try:
                return await run.aio.step("a", world, "a")
            except ConnectionError:
                caught.set()
                return "default"

        async def required():
            await caught.wait()
            return await run.aio.step("b", world, "b")

        return await asyncio.gather(optional(), required())

    graph, _ = run_agent(agent, retry=AT_ONCE)
    assert (graph.output("w"), world.calls) == (["default", "b"], {"a": 1, "b": 2})


def test_a_timeout_that_escapes_is_tried_again(run_agent):
    async def agent(run):
        return await asyncio.wait_for(run.aio.step("s", slow_at_first, run), 0.2 * run.attempt**9)

    async def slow_at_first(run):
        return await asyncio.sleep(PATIENCE if run.attempt == 1 else 0, "in time")

    graph, _ = run_agent(agent, retry=AT_ONCE)
    assert graph.output("w") == "in time"


def test_a_failed_child_that_was_made_up_for_is_not_retried_with_its_parent(run_agent):
    world = World("card", "receipt")

    def agent(run):
        with refused("child_failed"):
            run.call("card", Work("x", "child"))
        run.step("wallet", world, "wallet")
        run.step("receipt", world, "receipt")

    graph, _ = run_agent(agent, {"child": lambda run: world("card")})
    graph.retry("w")
    drive(graph)
    assert graph.work("w").state == "completed"
    assert world.calls == {"card": 1, "wallet": 1, "receipt": 2}


def test_retries_count_failures_in_a_row(run_agent):
    world = World(*"abcde")
    graph, _ = run_agent(
        lambda run: [run.step(name, world, name) for name in "abcde"], retry=Retry(2, delay=0)
    )
    assert (graph.output("w"), graph.work("w").attempts) == (list("abcde"), 6)


class RateLimited(ConnectionError):
    def __init__(self, *, retry_after, response):
        super().__init__(f"wait {retry_after} s")
        self.retry_after, self.response, self.codes = retry_after, response, [429]


def local_error():
    class Local(LookupError):
        pass

    return Local("defined in a function")


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (RateLimited(retry_after=7, response=object()), {"retry_after": 7, "codes": [429]}),
        (FileNotFoundError(errno.ENOENT, "gone", "a.txt"), {"errno": 2, "filename": "a.txt"}),
        (KeyError("key"), {"args": ("key",), "name": "s", "reason": "step_failed"}),
        (subprocess.CalledProcessError(3, ["ls"]), {"returncode": 3, "cmd": ["ls"]}),
        (RetryAfter(timedelta(minutes=1)), {"seconds": 60, "reason": "step_failed"}),
        (local_error(), {}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_steps_error_has_its_class_message_and_attributes_in_each_attempt(
    run_agent, error, attributes
):
    seen = []

    def fail():
        raise error

    def agent(run):
        try:
            run.step("s", fail)
        except type(error) as caught:
            seen.extend([caught, pickle.loads(pickle.dumps(caught))])
        run.sleep("nap", 0.01)

    run_agent(agent)
    assert len(seen) == 4
    for caught in seen:
        assert isinstance(caught, StepFailed) and isinstance(caught, type(error))
        assert (str(caught), caught.failure.type) == (str(error), type(error).__name__)
        assert {name: getattr(caught, name) for name in attributes} == attributes
        assert not hasattr(caught, "response")


def test_an_error_whose_class_is_not_imported_comes_back_as_its_nearest_base(start_host, tmp_path):
    (tmp_path / "vendor.py").write_text("class Declined(PermissionError): pass")
    source = """
        def pay():
            import vendor
            raise vendor.Declined("no")

        def agent(run):
            try:
                run.step("pay", pay)
            except PermissionError as error:
                print(type(error).__name__, "vendor" in sys.modules)
            run.wait("go")

        with System(LOG, {"a": agent}) as system:
            graph = system.graph("g")
            graph.schedule_update([Work("w", "a")])
            if graph.questions():
                graph.send("w", "go")
            graph.reconcile_and_wait()
    """
    assert start_host(source).output() == "Declined True\n"
    assert start_host(source).output() == "PermissionError False\n"


@pytest.mark.parametrize("error", [StopIteration(), ExceptionGroup("", [KeyError(), OSError()])])
def test_errors_that_python_treats_apart_come_back_as_plain_failures(error):
    def fail():
        raise error

    with pytest.raises(StepFailed) as caught:
        Run.fake().step("s", fail)
    assert caught.value.failure.type == type(error).__name__


@pytest.mark.parametrize(
    ("error", "state", "calls"),
    [(TimeoutError(), "pending", 1), (Fatal(), "failed", 1), (RetryAfter(0), "failed", 3)],
    ids=["other", "fatal", "retry after"],
)
@pytest.mark.parametrize("confirm", ["step", "work"])
def test_only_two_errors_say_that_a_confirm_effect_did_not_happen(
    run_agent, confirm, error, state, calls
):
    made = []

    def effect():
        made.append(1)
        raise error

    if confirm == "step":
        graph, result = run_agent(
            lambda run: run.step("s", effect, replay="confirm"), retry=AT_ONCE
        )
    else:
        graph, result = run_agent(lambda run: effect(), replay="confirm", retry=AT_ONCE)
    assert (graph.work("w").state, len(made)) == (state, calls)
    assert reasons(result) == ({"w": "replay_confirm_required"} if state == "pending" else {})


def test_an_agent_that_catches_an_unknown_outcome_goes_on(run_agent):
    world = World("pay", "mail")

    def agent(run):
        try:
            run.step("pay", world, "pay", replay="confirm")
        except ConnectionError:
            return run.step("mail", world, "mail")

    graph, _ = run_agent(agent, retry=AT_ONCE)
    assert (graph.output("w"), world.calls) == ("mail", {"pay": 1, "mail": 2})


def test_a_person_can_give_the_result_of_an_inner_confirm_step_that_raised(run_agent):
    world = World("pay")

    def agent(run):
        return run.step(
            "tool", lambda: run.step("pay", world, "pay", replay="confirm"), retry=AT_ONCE
        )

    graph, _ = run_agent(agent)
    assert graph.work("w").interrupted_steps == ["tool/pay"]
    graph.resolve("w", "paid", step="tool/pay")
    drive(graph)
    assert (graph.output("w"), world.calls) == ("paid", {"pay": 1})


def test_a_confirm_step_that_returned_never_runs_again(run_agent):
    made = []

    def agent(run):
        try:
            run.step("pay", lambda: (made.append(1), object())[1], replay="confirm")
        except StepFailed as error:
            raise RuntimeError from error

    graph, _ = run_agent(agent, retry=AT_ONCE)
    graph.retry("w")
    drive(graph)
    assert made == [1]


def test_a_long_delay_between_tries_holds_no_slot_and_outlives_a_restart(open_system):
    world, clock = World("s"), Clock()
    agents = {"a": lambda run: run.step("s", world, "s", retry=Retry(2, timedelta(hours=1)))}
    graph = open_system(agents, clock=clock).graph("g")
    graph.schedule_update([Work("w", "a")])
    wait_for(graph, "attempt_suspended")
    assert graph.work("w").deferred.reason == "not_due"
    clock.skipped = 3601
    graph = open_system(agents, clock=clock).graph("g")
    drive(graph)
    assert [event.value["tries"] for event in events_of(graph, "step_ended")] == [1, 2]
    assert graph.output("w") == "s"


def test_a_next_try_keeps_the_finished_steps_within_it(run_agent):
    world = World("second")

    def outer(run):
        return [run.step(name, world, name) for name in ("first", "second")]

    def agent(run):
        return run.step("outer", outer, run, retry=AT_ONCE)

    graph, _ = run_agent(agent)
    assert (graph.output("w"), world.calls) == (["first", "second"], {"first": 1, "second": 2})
    world.calls.clear()
    assert agent(Run.fake()) == ["first", "second"]


@pytest.mark.parametrize("form", ["blocking", "awaited"])
def test_a_try_that_ran_out_of_time_ends_before_the_next_begins(open_system, form):
    may_end, story = threading.Event(), []

    def function():
        story.append("begin")
        may_end.wait(PATIENCE)
        story.append("end")
        return len(story)

    options = {"timeout": 0.3, "retry": Retry(50, delay=0)}

    async def awaiting(run):
        return await run.aio.step("s", function, **options)

    agent = awaiting if form == "awaited" else lambda run: run.step("s", function, **options)
    graph = open_system({"a": agent}).graph("g")
    graph.schedule_update([Work("w", "a")])
    assert wait_for(graph, "step_ended").value["error"]["type"] == "TimeoutError"
    may_end.set()
    drive(graph)
    assert story[:4] == ["begin", "end", "begin", "end"] and graph.output("w") == len(story)


def test_a_step_that_ran_out_of_time_fails_alike_on_replay(run_agent):
    calls = []

    async def hang():
        calls.append(1)
        await asyncio.sleep(PATIENCE)

    async def agent(run):
        try:
            await run.aio.step("s", hang, timeout=timedelta(milliseconds=10))
        except TimeoutError as error:
            await run.aio.sleep("nap", timedelta(milliseconds=10))
            return str(error)

    graph, _ = run_agent(agent)
    assert (graph.output("w"), calls) == ("step 's' took over 0.01 s", [1])


def test_a_pause_that_a_step_swallows_is_not_stored_as_its_result(open_system):
    world, began, paused = World(), threading.Event(), threading.Event()

    def agent(run):
        def outer():
            began.set()
            paused.wait(PATIENCE)
            try:
                return run.step("pay", world, "pay")
            except Exception:
                return "could not pay"

        return run.step("outer", outer)

    graph = open_system({"a": agent}, stop_grace=PATIENCE).graph("g")
    graph.schedule_update([Work("w", "a")])
    assert began.wait(PATIENCE)
    graph.stop()
    graph.work("w")
    paused.set()
    drive(graph)
    graph.wake()
    drive(graph)
    assert (graph.output("w"), world.calls) == ("pay", {"pay": 1})
