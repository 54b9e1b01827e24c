"""A message that a receiver gave back, and what is sent to a graph that its run has left."""

import asyncio

import pytest
from functions.test_messages import chat, holds, rest, take
from support import PATIENCE, refused

from graphfold.actors import Run, agent
from graphfold.projections import verify


@agent
async def racer(run: Run) -> None:
    racing = [asyncio.create_task(each) for each in (run.aio.receive("t"), run.aio.wait("first"))]
    for loser in (await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED))[1]:
        loser.cancel()
    await run.aio.wait("end")


@pytest.fixture
def system(open_system):
    """The run `loser` was handed a message, lost its race, and is still unfinished."""
    system = open_system([racer, take])
    loser = rest(system.start(racer, id="loser"))
    loser.graph.stop()
    loser.send("first")
    system.post("t", "a secret")
    loser.graph.wake()
    assert [each.name for each in rest(loser).questions()] == ["end"]
    return system


@pytest.mark.parametrize("is_taken", [False, True])
def test_every_copy_is_erased_and_the_loser_goes_on(system, log_path, is_taken):
    if is_taken:
        winner = system.start(take, ("t", 1))
        assert winner.result(PATIENCE) == ["a secret"]
        winner.graph.forget()
    else:
        assert system.forget_topic("t") == 1
    system.handle("loser").send("end")
    system.handle("loser").result(PATIENCE)
    verify(system.log)
    system.close()
    assert not holds(log_path, "a secret")


def test_forgetting_the_loser_leaves_the_message_for_another_run(system, log_path):
    system.handle("loser").send("end")
    rest(system.handle("loser")).graph.forget()
    winner = system.start(take, ("t", 1))
    assert winner.result(PATIENCE) == ["a secret"]
    winner.graph.forget()
    verify(system.log)
    system.close()
    assert not holds(log_path, "a secret")


def test_a_message_of_none_can_be_erased(open_system):
    system = open_system([take])
    for topic in ("kept", "erased"):
        system.post(topic, None)
    assert system.forget_topic("erased") == 1
    assert system.start(take, ("kept", 1)).result(PATIENCE) == [None]
    verify(system.log)


def test_labels_budgets_and_pauses_follow_a_run_to_its_latest_graph(open_system):
    system = open_system([chat])
    handle = system.start(chat, [], id="ann")
    first = handle.graph
    handle.post("hello")
    assert rest(handle).graph.id == "ann~2"
    first.label(plan="max")
    first.set_budget(usd=1)
    first.stop()
    assert [each.id for each in system.find({"plan": "max"}).items] == ["ann"]
    assert handle.graph.summary().paused
    first.wake()
    handle.post("more")
    assert rest(handle).graph.summary().waiting == {"budget_exhausted": 1}
    with refused("run_conflict", "'ann~2' is that of a graph"):
        system.start(chat, [], id="ann~2")
    with refused("invalid_argument", "usd"):
        first.set_budget(usd=10**400)
    verify(system.log)
