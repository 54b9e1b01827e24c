import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest
from support import PATIENCE

from graphfold.actors import ControlStore, Work
from graphfold.eventlog import GraphError
from graphfold.eventlog.storage.environment import Environment
from graphfold.projections import replay


class Batcher:
    """Holds the store inside one commit while more commands queue up behind it, in order."""

    def __init__(self, log_path, monkeypatch):
        others = set(pykka.ActorRegistry.get_all())
        self.store = ControlStore.open(log_path)
        (address,) = set(pykka.ActorRegistry.get_all()) - others
        self.mailbox = address.actor_inbox
        self.transactions = 0
        self.in_commit, self.release = threading.Event(), threading.Event()
        write = Environment.write

        def held_write(environment, writer):
            self.in_commit.set()
            assert self.release.wait(PATIENCE)
            self.transactions += 1
            return write(environment, writer)

        monkeypatch.setattr(Environment, "write", held_write)

    def commit_together(self, updates):
        """Each update's row, or the reason that it was refused."""
        commit = self.store.commit_schedule_update
        with ThreadPoolExecutor(len(updates) + 1) as pool:
            first = pool.submit(commit, "first", [Work("a", "agent")])
            assert self.in_commit.wait(PATIENCE)
            calls = []
            for update in updates:
                calls.append(pool.submit(commit, *update))
                while len(self.mailbox) < len(calls):
                    time.sleep(0.001)
            assert not any(call.done() for call in [first, *calls]), "a reply came before a commit"
            assert self.store.log.position == 0
            self.release.set()
        return [
            call.exception().reason if isinstance(call.exception(), GraphError) else call.result()
            for call in calls
        ]


@pytest.fixture
def batcher(log_path, monkeypatch):
    batcher = Batcher(log_path, monkeypatch)
    yield batcher
    batcher.release.set()
    batcher.store.close()


def test_all_that_waits_shares_one_transaction(batcher):
    rows = batcher.commit_together([(f"g{n % 4}", [Work(f"w{n}", "agent")]) for n in range(20)])
    assert [row.revision for row in rows] == [1 + n // 4 for n in range(20)]
    assert batcher.transactions == 2


def test_later_commands_see_earlier_ones_and_a_refusal_affects_no_other(batcher):
    a, b = Work("a", "agent"), Work("b", "agent", after=["a"])
    first, refusal, second, repeat, orphan, changed = batcher.commit_together(
        [
            ("g", [a]),
            ("g", [Work("half", "agent"), Work("bad", "agent", after=["nothing"])]),
            ("g", [b]),
            ("g", [b]),
            ("g", [Work("c", "agent", after=["half"])]),
            ("g", [Work("a", "agent", "changed")]),
        ]
    )
    assert (first.revision, second.revision, repeat.created) == (1, 2, False)
    assert (refusal, orphan, changed) == ("unknown_work", "unknown_work", "duplicate_work_id")
    assert batcher.transactions == 2
    assert [work.work_id for work in replay(batcher.store.log, "g").schedule.work] == ["a", "b"]
