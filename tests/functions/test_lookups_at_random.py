"""Random histories of runs, messages, labels, erasures and prunes.

The live lookups table must equal a rebuilt one, and a search must agree with the graphs themselves.
GRAPHFOLD_LOOKUPS sets the number of histories.
"""

import os
import random
import time
from contextlib import suppress

import pytest
from support import PATIENCE
from support.audit import table

from graphfold.actors import Stop, System, agent
from graphfold.eventlog import GraphError
from graphfold.projections import verify

TOPICS = None, None, "a", "b"


@agent
def follow(run, topic):
    """It does what each message says."""
    for turn in range(3):
        message = run.receive(topic, type=str)
        run.step(f"pay {turn}", lambda: run.spend(usd=0.1))
        if message == "again":
            run.again(topic)
        elif message == "fail" and not run.idempotency_key.startswith(tuple("0123")):
            raise (KeyError, OSError)[turn % 2]
        elif message == "ask":
            run.wait(f"question {turn}")
    return topic


def act(system, chance, ids):
    labels = {"tenant": chance.choice("xy"), "plan": chance.choice("pq")}
    if not ids or chance.random() < 0.15:
        ids.append(system.start(follow, chance.choice(TOPICS), labels=labels).id)
    handle, key = system.handle(chance.choice(ids)), chance.choice([None, "k", "l"])
    message = chance.choice(["go", "go", "again", "again", "fail", "ask", 7])
    chance.choice(
        [
            *[lambda: handle.post(message, key=key)] * 5,
            *[lambda: system.post(chance.choice("ab"), message, key=key)] * 3,
            lambda: [handle.send(each.name) for each in handle.questions()],
            lambda: ids.append(handle.fork("pay 0").id),
            lambda: handle.graph.retry("follow"),
            lambda: handle.graph.redo("follow", from_step=chance.choice([None, "pay 1"])),
            lambda: handle.graph.schedule_update(stop=[Stop("follow")]),
            lambda: chance.choice([handle.graph.stop, handle.graph.wake, handle.graph.wake])(),
            lambda: handle.graph.label(tenant=chance.choice(["x", "y", None])),
            lambda: handle.graph.forget(),
            lambda: system.forget_topic("a"),
            lambda: system.set_budget({"tenant": "x"}, usd=chance.choice([0.5, 1, None])),
            lambda: chance.random() < 0.3 and system.prune(time.time()),
        ]
    )()


def rest(system):
    position = None
    while position != (position := system.log.position):
        for graph_id in system.graph_ids():
            system.graph(graph_id).reconcile_and_wait(PATIENCE)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHFOLD_LOOKUPS", "4"))))
def test_the_live_table_equals_a_rebuilt_one(log_path, seed):
    chance, ids = random.Random(seed), []
    for _ in range(3):
        with System(log_path, [follow], shared=seed % 2 == 1) as system:
            system.recover()
            for _ in range(70):
                with suppress(GraphError):
                    act(system, chance, ids)
            rest(system)
            found = system.find(limit=1000).items
            for state, count in system.stats().counts.items():
                rows = [each for each in found if each.state == state]
                assert len(rows) == count
                chosen = [each for each in rows if each.labels.get("tenant") == "x"]
                assert system.find({"tenant": "x"}, state=state).items == chosen
            for each in found:
                (work,) = system.graph(each.graph_id).list_work().work
                words = {"pending": "waiting", "stopped": "cancelled"}
                assert each.state == words.get(work.state, work.state)
            assert verify(system.log).graphs
    with table(log_path, "lookups") as rows:
        live = dict(rows)
        rows.clear()
    with table(log_path, "meta") as rows:
        del rows[b"lookups_built_at"]
    System(log_path).close()
    with table(log_path, "lookups") as rebuilt:
        assert live and rebuilt == live
