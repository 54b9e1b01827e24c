import pytest
from support import refused
from support.hosting import drive, reasons
from support.kills import KillableHost

from graphfold.actors import Retry, Work


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


def spender(run):
    for turn in range(run.args):
        run.step(f"{run.work_id}-{turn}", lambda: run.spend(usd=0.1, tokens=900))


def test_spending_in_a_step_counts_once_across_a_kill(host):
    host.open(spender=spender)
    host.add_and_die(Work("w", "spender", args=10), Work("free", "give"), at="w-6")
    assert host.graph.usage() == {"usd": 0.6, "tokens": 5400}
    host.drive()
    assert host.graph.usage() == host.graph.usage("w") == {"usd": 1, "tokens": 9000}
    assert (host.graph.usage("free"), host.system.graph("other").usage()) == ({}, {})
    with refused("work_not_found"):
        host.graph.usage("nobody")


def test_usage_adds_up_items_children_failed_attempts_and_redos(host):
    def wasteful(run):
        run.step("waste", lambda: (run.spend(usd=1), 1 / 0))

    host.open(
        spender=spender,
        wasteful=wasteful,
        parent=lambda run: run.call("c", Work("w", "spender", args=run.item)),
    )
    host.drive(
        Work("s", "emit", args={"a": 1, "b": 2}),
        Work("e", "parent", each="s"),
        Work("bad", "wasteful", retry=Retry(2, delay=0)),
    )
    host.killed(lambda graph: graph.redo("e/a"))
    host.drive()
    spent = [host.graph.usage(name)["usd"] for name in ("e/a", "e/b/c/w", "e", "bad", None)]
    assert spent == [0.2, 0.2, 0.4, 2, 2.4]


@pytest.mark.parametrize("lifted", [None, 100])
def test_at_a_limit_nothing_starts_until_it_is_lifted(host, lifted):
    host.open(spender=spender)
    host.graph.set_budget(usd=0.3, tokens=10**6)
    host.add_and_die(Work("w", "spender", args=8), at="w-1")
    host.drive()
    result = host.drive(Work("next", "give"))
    assert result.status == "waiting"
    assert reasons(result) == {"w": "budget_exhausted", "next": "budget_exhausted"}
    assert (host.graph.usage()["usd"], host.graph.work("w").error) == (0.3, None)
    assert host.system.graph_ids(waiting="budget_exhausted") == ["g"]

    host.ran()
    host.killed(lambda graph: graph.set_budget(usd=0.5, by="owner"), at="w-4")
    assert reasons(host.drive())["w"] == "budget_exhausted"
    host.graph.set_budget(usd=lifted)
    assert host.drive().status == "reconciled"
    assert [mark for mark in host.ran() if "-" in mark] == [f"w-{n}" for n in (3, 4, 4, 5, 6, 7)]


def test_a_limit_that_is_not_named_stays_and_other_graphs_are_free(host):
    host.open(spender=spender)
    host.graph.set_budget(tokens=900)
    host.graph.set_budget(usd=None)
    host.graph.set_budget(usd=50)
    assert reasons(host.drive(Work("w", "spender", args=2))) == {"w": "budget_exhausted"}
    assert drive(host.system.graph("h"), Work("w", "spender", args=2)).status == "reconciled"


def test_a_limit_that_is_set_during_a_run_holds_its_next_step(host):
    def agent(run):
        run.step("first", lambda: host.graph.set_budget(usd=0))
        run.step("second", int)

    host.open(agent=agent)
    assert reasons(host.drive(Work("w", "agent", replay="confirm"))) == {"w": "budget_exhausted"}
    assert host.ran() == ["w", "first"]


@pytest.mark.parametrize("limits", [{}, {"usd": -1}, {"usd": "5"}, {"usd": ""}, {"usd": False}])
def test_a_limit_that_is_no_amount_is_refused(host, limits):
    with refused("invalid_argument"):
        host.graph.set_budget(**limits)


def test_the_host_is_told_once_of_a_limit_that_nothing_feeds(open_system, caplog):
    system = open_system({"a": lambda run: run.spend(tokens=5)})
    graph = system.graph("g")
    graph.set_budget(tokens=100, usd=1)
    for name in "ab":
        graph.schedule_update([Work(name, "a")])
        graph.reconcile_and_wait()
    system.close()
    (told,) = [record.getMessage() for record in caplog.records]
    assert "limit on ['usd']" in told and "['tokens']" in told
