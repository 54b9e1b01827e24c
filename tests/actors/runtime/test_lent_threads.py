"""An agent's thread takes the turn of actors that are idle."""

import asyncio
import contextvars
import sys
import threading
import time

import pytest
from support import PATIENCE
from support.hosting import drive

from graphfold.actors import Work
from graphfold.actors.runtime.actor import BaseActor, send, stop
from graphfold.actors.runtime.mailbox import Loan, this_thread
from graphfold.actors.runtime.replies import Replies

DEEP = sys.getrecursionlimit() - 100
tenant = contextvars.ContextVar("tenant", default=None)


@pytest.fixture
def commits_on_its_thread(open_system):
    """Gives what the store's clock saw of the agent's context, when called on its thread."""

    def run_(step):
        seen, own = [], []

        def clock():
            if threading.get_ident() in own:
                seen.append(tenant.get())
            return time.time()

        def agent(run):
            tenant.set("acme")
            own.append(threading.get_ident())
            results = [step(run, str(number)) for number in range(200)]
            own.clear()
            return results

        graph = open_system({"a": agent}, clock=clock).graph("g")
        drive(graph, Work("w", "a"))
        assert graph.output("w") == list(range(200))
        return seen

    return run_


def test_a_lone_step_commits_on_its_own_thread_without_its_context(commits_on_its_thread):
    assert set(commits_on_its_thread(lambda run, name: run.step(name, int, name))) == {None}


def test_a_loop_is_not_held_up_by_a_commit(commits_on_its_thread):
    assert not commits_on_its_thread(lambda run, name: asyncio.run(run.aio.step(name, int, name)))


def test_a_deep_stack_is_not_lent(commits_on_its_thread):
    def step(run, name, depth=DEEP):
        return step(run, name, depth - 1) if depth else run.step(name, int, name)

    assert not commits_on_its_thread(step)


def test_messages_come_one_at_a_time_and_in_order_whoever_handles_them():
    senders, count = 4, 3000
    got, handlers, inside = {number: [] for number in range(senders)}, set(), threading.Lock()
    heard = [threading.Semaphore(0) for _ in got]

    class Actor(BaseActor):
        def receive(self, message):
            assert inside.acquire(blocking=False)
            time.sleep(0)
            got[message[0]].append(message[1])
            handlers.add(threading.get_ident())
            inside.release()
            heard[message[0]].release()

    def talk(sender):
        this_thread.may_be_lent = sender > 0
        for number in range(0, count, 3):
            with Loan(until=lambda: len(got[sender]) % 7 == 6):
                for each in range(number, number + 3):
                    send(address, (sender, each))
            # Nothing more is sent until all three are heard, so a lost wake-up would show.
            if not all(heard[sender].acquire(timeout=PATIENCE) for _ in range(3)):
                return

    address = Actor.start(replies := Replies())
    threads = [threading.Thread(target=talk, args=[sender]) for sender in got]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert replies.ended_with is None
    stop(address)
    assert got == {sender: list(range(count)) for sender in got}
    assert threads[0].ident not in handlers
