"""Mailboxes, topics and `again`."""

import asyncio
import time
from dataclasses import dataclass

import pytest
from support import PATIENCE, refused, wait_for
from support.audit import cli, cli_json

from graphfold.actors import Run, Skip, Stop, Work, agent, connect
from graphfold.actors.store import messages
from graphfold.projections import verify


@agent
def take(run: Run, plan: tuple[str | None, int]) -> list:
    topic, count = plan
    return [run.receive(topic) for _ in range(count)]


@agent
def chat(run: Run, heard: list[str]) -> list[str]:
    text = run.receive(type=str)
    if text == "bye":
        return heard
    run.step("reply", lambda: (run.spend(usd=1), run.emit(text, partial=True), None)[-1])
    return run.again([*heard, text])


def rest(handle):
    """Until it waits, or has ended."""
    graph_id = None
    while graph_id != (graph_id := handle.graph.id):
        handle.graph.reconcile_and_wait(PATIENCE)
    return handle


def holds(log_path, text):
    return text.encode() in (log_path / "data.mdb").read_bytes()


def test_a_mailbox_gives_each_message_once_in_order(open_system):
    handle = rest(open_system([take]).start(take, (None, 3), id="r"))
    assert handle.graph.work("take").deferred.reason == "message_awaited"
    assert (handle.state(), handle.questions()) == ("waiting", [])
    assert [handle.post(n, key=f"k{n}") for n in (1, 2, 1)] == [True, True, False]
    system = open_system([take])
    handle = system.handle("r")
    handle.post(None)
    assert handle.result(PATIENCE) == [1, 2, None]
    assert handle.post(2, key="k2") is False
    with refused("run_ended", "'r'"):
        handle.post(4)
    verify(system.log)


def test_a_message_waits_for_a_receiver_that_has_not_started(open_system, log_path):
    with connect(log_path) as client:
        for n in range(3):
            client.post("order-7", n)
    system = open_system([take])
    assert system.prune(time.time() + 1) == []
    assert system.find().items == []
    assert system.start(take, ("order-7", 2)).result(PATIENCE) == [0, 1]
    assert system.start(take, ("order-7", 1)).result(PATIENCE) == [2]
    assert len(system.prune(time.time() + 1)) == 5
    verify(system.log)


def test_the_receiver_that_has_waited_longest_is_served(open_system, log_path):
    system = open_system([take])
    stopped, first, second = [rest(system.start(take, ("jobs", 1))) for _ in range(3)]
    stopped.graph.schedule_update(stop=[Stop("take")])
    system.close()
    with connect(log_path) as client:
        assert [client.post("jobs", n, key=str(n)) for n in (1, 1, 2)] == [True, False, True]
    system = open_system([take])
    system.recover()
    assert [system.handle(each.id).result(PATIENCE) for each in (first, second)] == [[1], [2]]
    verify(system.log)


def test_a_receiver_that_was_cancelled_leaves_the_message_to_the_next(open_system, log_path):
    system = open_system([take])
    cancelled, live = [rest(system.start(take, ("jobs", 1))) for _ in range(2)]
    system.close()
    with connect(log_path) as client:
        client.handle(cancelled.id).cancel()
        client.post("jobs", "A7")
    system = open_system([take])
    system.recover()
    assert rest(system.handle(cancelled.id)).state() == "cancelled"
    assert system.handle(live.id).result(PATIENCE) == ["A7"]
    verify(system.log)


def test_a_graph_that_only_holds_a_message_or_a_budget_is_no_work(open_system, log_path):
    system = open_system([take], supervisor=print)
    system.post("orders", "a word")
    system.set_budget({"tenant": "acme"}, usd=1)
    assert system.recover() == []
    for graph_id in system.graph_ids():
        cli("status", log_path, "--graph", graph_id)
        cli("report", log_path, "--graph", graph_id, "-o", log_path.parent / f"{graph_id}.html")
    assert "a word" in cli("events", log_path).stdout
    cli("status", log_path)


def test_plain_work_receives_on_a_topic(open_system):
    system = open_system({"plain": lambda run: run.receive("jobs")})
    graph = system.graph("g")
    graph.schedule_update([Work(name, "plain") for name in "ab"])
    assert graph.reconcile_and_wait(PATIENCE).status == "waiting"
    system.post("jobs", 1), system.post("jobs", 2)
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert {graph.output("a"), graph.output("b")} == {1, 2}


def test_a_message_that_does_not_fit_is_set_aside(open_system, log_path):
    @dataclass
    class Paid:
        amount: int

    @agent
    def order(run) -> int:
        return run.receive(type=Paid).amount

    handle = open_system([order]).start(order, id="r")
    handle.post({"amount": "much"}), handle.post({"amount": 5})
    assert handle.result(PATIENCE) == 5
    shown = cli("why", log_path, "--graph", "r", "order").stdout
    assert all(text in shown for text in ("set aside", "much", "does not fit"))


def test_the_loser_of_a_race_gives_its_message_back(open_system, log_path):
    @agent
    async def racing(run):
        tasks = [asyncio.ensure_future(each) for each in (run.aio.wait("q"), run.aio.receive())]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return done.pop().result(), await run.aio.receive(), await run.aio.receive()

    rest(open_system([racing]).start(racing, id="r"))
    open_system().close()
    with connect(log_path) as client:
        handle = client.handle("r")
        handle.send("q", "answer"), handle.post(1), handle.post(2)
    system = open_system([racing])
    assert system.handle("r").result(PATIENCE) == ["answer", 1, 2]
    verify(system.log)


def test_a_redo_gives_back_the_messages_that_it_drops(open_system):
    system = open_system([take])
    handle = system.start(take, (None, 2))
    handle.post("a"), handle.post("b")
    assert handle.result(PATIENCE) == ["a", "b"]
    handle.graph.redo("take", args=[None, 3])
    handle.post("c")
    assert handle.result(PATIENCE) == ["a", "b", "c"]
    verify(system.log)


def test_a_run_that_is_skipped_gives_none_whatever_its_annotation(open_system):
    @agent
    def count(run: Run) -> int:
        raise Skip("nothing to count")

    assert open_system([count]).start(count).result(PATIENCE) is None


def test_a_bad_post_writes_nothing(open_system, monkeypatch):
    monkeypatch.setattr(messages, "MAX_BACKLOG", 2)
    system = open_system([take])
    system.post("t", 1), system.post("t", 2)
    position = system.log.position
    with refused("topic_full", "'t'"):
        system.post("t", 3)
    with refused("value_too_large", "the message"):
        system.post("u", "x" * (17 << 20))
    with refused("invalid_id", "the topic"):
        system.post("", 1)
    assert system.log.position == position
    assert system.start(take, ("t", 1)).result(PATIENCE) == [1]
    assert system.post("t", 3)


def test_messages_are_erased_while_they_wait_and_with_their_receiver(open_system, log_path):
    system = open_system([take])
    system.post("taken", "a first secret"), system.post("waiting", "a second secret")
    handle = system.start(take, ("taken", 1))
    handle.result(PATIENCE)
    handle.graph.forget()
    assert system.forget_topic("waiting") == 1
    system.post("waiting", "later")
    assert system.start(take, ("waiting", 1)).result(PATIENCE) == ["later"]
    verify(system.log)
    system.close()
    assert not holds(log_path, "secret")


def test_again_carries_the_handle_labels_budget_and_messages_over(open_system, log_path):
    with connect(log_path) as client:
        handle = client.start("chat", [], id="c", labels={"who": "ann"})
        handle.graph.set_budget(usd=2)
        for text in ("one", "two", "three"):
            handle.post(text, key=text)
    system = open_system([chat])
    handle = rest(system.handle("c"))
    assert (handle.graph.id, handle.graph.usage()) == ("c~3", {"usd": 2})
    assert handle.graph.work("chat").deferred.reason == "budget_exhausted"
    assert [(each.id, each.graph_id) for each in system.find({"who": "ann"}).items] == [
        ("c", "c~3")
    ]
    assert system.stats().counts == {"waiting": 1}
    # The first graph still holds "three".
    assert system.prune(time.time() + 1) == ["c~2"]
    handle.graph.set_budget(usd=None)
    assert handle.post("one", key="one") is False
    handle.post("bye")
    assert handle.result(PATIENCE) == ["one", "two", "three"]
    assert system.usage({"who": "ann"}) == {"usd": 3}
    assert system.start(chat, [], id="c").result(0) == ["one", "two", "three"]
    assert cli_json("output", log_path, "--graph", "c") == ["one", "two", "three"]
    assert "graph c~4" in cli("why", log_path, "--graph", "c").stdout
    assert "went on as c~2" in cli("why", log_path, "--graph", "c", "chat").stdout
    with refused("run_continued"):
        system.graph("c").redo("chat")
    verify(system.log)


def test_a_run_goes_on_once_its_first_graph_is_pruned(open_system):
    system = open_system([chat])
    handle = system.start(chat, [], id="c")
    handle.post("one", key="first")
    wait_for(system.graph("c~2"), "attempt_suspended")
    rest(handle)
    assert system.prune(time.time() + 1) == ["c"]
    assert handle.post("one", key="first") is False
    system.start(chat, [], id="c").post("bye")
    assert system.handle("c").result(PATIENCE) == ["one"]
    verify(system.log)


@pytest.mark.parametrize("work_id", [None, "chat"])
def test_forgetting_a_run_forgets_all_its_graphs(open_system, log_path, work_id):
    system = open_system([chat])
    handle = system.start(chat, [], id="c")
    handle.post("a secret"), handle.post("another secret")
    rest(handle)
    with refused("content_needed"):
        system.graph("c").forget(work_id)
    handle.post("bye")
    handle.result(PATIENCE)
    system.graph("c").forget(work_id)
    verify(system.log)
    system.close()
    assert not holds(log_path, "secret")


def test_a_stream_follows_a_run_through_its_graphs(open_system):
    handle = open_system([chat]).start(chat, [])
    with handle.stream() as live:
        for text in ("one", "two", "three", "bye"):
            handle.post(text)
        events = list(live)
    assert [event.value for event in events] == ["one", "two", "three"]
    assert [event.value for event in handle.stream(events[0].position)] == ["two", "three"]


def test_an_answer_that_is_repeated_after_again_does_not_answer_the_next_turn(open_system):
    @agent
    def desk(run: Run) -> None:
        run.wait("approve", ask=run.receive())
        run.again()

    handle = open_system([desk]).start(desk)
    handle.post(5)
    rest(handle).send("approve", True)
    with refused("answer_too_early", "run.again"):
        rest(handle).send("approve", True)
    handle.send("another", "ahead of time")
    handle.post(5000)
    assert [each.ask for each in rest(handle).questions()] == [5000]
    handle.send("approve", True)
