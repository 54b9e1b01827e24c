"""The Django set-up in docs/hosts.md, with real Django on SQLite."""

import json
import re

import pytest
from support.hosting import REPOSITORY

GUIDE = (REPOSITORY / "docs" / "hosts.md").read_text(encoding="utf-8")
SETUP = re.search(r"## Django.*?```python\n(.*?)```", GUIDE, re.S)[1]
HOST = """
import json, django
from django.conf import settings
from django.db import connection, transaction

sqlite = {"ENGINE": "django.db.backends.sqlite3"}
settings.configure(DATABASES={name: sqlite | {"NAME": name} for name in ("default", "second")})
django.setup()
connection.cursor().execute("create table payments (amount)")
used = []

def pay():
    used.append(connections["default"])
    connection.cursor().execute("insert into payments values (1)")

def around(run):
    with transaction.atomic():
        run.step("pay", pay)
        run.wait("review")

def around_on_a_second_database(run):
    with transaction.atomic(using="second"):
        run.step("pay", pay)

def around_an_inner_step(run):
    run.step("outer", transaction.atomic(lambda: run.step("pay", pay)))

def left_open(run):
    run.step("pay", lambda: transaction.set_autocommit(False) or pay())

def inside(run):
    run.step("pay", transaction.atomic(pay))
    run.wait("review")

async def inside_and_async(run):
    await run.aio.step("pay", transaction.atomic(pay))
    await run.aio.step("pause", asyncio.sleep, 0)
    await run.aio.wait("review")

def beside_a_cursor(run):
    rows = connection.cursor().execute("select 1 union all select 2")
    run.step("look", str)
    assert rows.fetchall() == [(1,), (2,)]
    run.step("pay", pay)

with System(LOG, {"agent": globals()[sys.argv[2]]}) as system:
    system.wrap_runs(django_connections)
    graph = system.graph("g")
    graph.schedule_update([Work("a", "agent")])
    graph.reconcile_and_wait()
    if graph.questions():
        graph.send("a", "review")
        graph.reconcile_and_wait()
    work = graph.work("a")
print(json.dumps({
    "state": work.state,
    "error": work.error,
    "steps": work.steps,
    "open": sum(each.connection is not None for each in used),
    "payments": len(connection.cursor().execute("select * from payments").fetchall()),
}))
"""


@pytest.fixture
def outcome(start_host):
    return lambda agent: json.loads(start_host(SETUP + HOST, agent).output())


@pytest.mark.parametrize(
    "agent", ["around", "around_on_a_second_database", "around_an_inner_step", "left_open"]
)
def test_a_step_that_could_be_rolled_back_does_not_finish(outcome, agent):
    found = outcome(agent)
    assert "pay' is inside a transaction" in found.pop("error")
    assert found == {"state": "failed", "steps": [], "open": 0, "payments": 0}


@pytest.mark.parametrize("agent", ["inside", "inside_and_async", "beside_a_cursor"])
def test_a_step_that_commits_pays_once_and_leaves_no_connection(outcome, agent):
    found = outcome(agent)
    assert "pay" in found.pop("steps")
    assert found == {"state": "completed", "error": None, "open": 0, "payments": 1}
