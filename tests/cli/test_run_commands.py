"""`list`, `post`, `fork`, and the commands that take filters."""

import pytest
from support import PATIENCE
from support.audit import cli, cli_json

from graphfold.actors import FakeClock, System, agent
from graphfold.actors.remote.backend import RemoteBackend
from graphfold.cli import bulk
from graphfold.projections import verify
from graphfold.projections.search import Filters

ACME = "--label", "tenant=acme"


@pytest.fixture
def outage():
    return [True]


@pytest.fixture
def system(open_system, outage):
    def call(how):
        if outage and how != "fine":
            raise ConnectionError("the secret service is down")
        return how

    @agent
    def job(run, how):
        run.step("first", str, "a secret")
        if how == "ask":
            run.wait("question")
        return run.step("call", call, how, replay="confirm" if how == "pay" else "safe")

    system = open_system([job], shared=True)
    for id, how, tenant in (
        *[("a1", "fine", "acme"), ("a2", "down", "acme"), ("a3", "down", "acme")],
        *[("a4", "pay", "acme"), ("b1", "down", "beta"), ("b2", "ask", "beta")],
    ):
        system.start(job, how, id=id, labels={"tenant": tenant}).graph.reconcile_and_wait(PATIENCE)
    return system


def ids(rows):
    return [row["id"] for row in rows]


def test_list_filters_and_pages(system, log_path):
    first = cli_json("list", log_path, *ACME, "--limit", 3, "--since", "1h")
    rest = cli_json("list", log_path, *ACME, "--cursor", first["next_cursor"])
    assert (ids(first["items"]), ids(rest["items"])) == (["a4", "a3", "a2"], ["a1"])
    shown = cli("list", log_path, "--error", "ConnectionError", "--limit", 1).stdout
    assert all(word in shown for word in ("b1", "failed", "tenant=beta", "--cursor"))
    assert "Nothing matches" in cli("list", log_path, "--since", "2999-01-01").stdout


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--label", "tenant"], "--label"),
        (["--state", "broken"], "'broken'"),
        (["--since", "yesterday"], "--since"),
        ([], "either --graph"),
        (["--graph", "a2", *ACME], "either --graph"),
    ],
)
def test_a_bad_filter_changes_nothing(system, log_path, arguments, named):
    position = system.log.position
    assert named in cli("retry", log_path, *arguments, "--yes", code=2).stderr
    assert (system.log.position, list(log_path.glob("*.unfinished"))) == (position, [])


def test_a_bulk_retry_lists_first_and_leaves_unknown_outcomes(system, log_path, outage):
    outage.clear()
    position, arguments = system.log.position, ("retry", log_path, *ACME, "--state", "failed")
    shown = cli(*arguments).stdout
    assert all(text in shown for text in ("Would retry 2 runs", "a4: its outcome is unknown"))
    assert system.log.position == position
    done = cli_json(*arguments, "--yes")
    assert (ids(done["runs"]), ids(done["left_alone"])) == (["a3", "a2"], ["a4"])
    assert [system.handle(id).result(PATIENCE) for id in ("a2", "a3")] == ["down", "down"]
    assert [system.handle(id).state() for id in ("a4", "b1")] == ["waiting", "failed"]
    assert ids(cli_json("confirm", log_path, *ACME, "--yes")["runs"]) == ["a4"]
    assert system.handle("a4").result(PATIENCE) == "pay"
    cli("retry", log_path, "--graph", "b1")
    assert system.handle("b1").result(PATIENCE) == "down"


def test_a_command_that_was_cut_short_acts_once_on_each_run(system, log_path):
    def retries():
        for id in ("a2", "a3"):
            system.graph(id).reconcile_and_wait(PATIENCE)
        events = {id: cli_json("why", log_path, "--graph", id, "job") for id in ("a2", "a3")}
        return [len(why["runs"]) - 1 for why in events.values()]

    backend = RemoteBackend(log_path)
    next(bulk.carry_out(backend, "retry", Filters({"tenant": "acme"}, "failed"), None, ""))
    backend.close(0.0)
    assert retries() == [0, 1]
    cli("retry", log_path, *ACME, "--state", "failed", "--yes")
    assert retries() == [1, 1]
    cli("retry", log_path, *ACME, "--state", "failed", "--yes")
    assert retries() == [2, 2]


def test_a_command_that_was_cut_short_knows_a_run_that_has_begun_again(log_path):
    tries, clock = [], FakeClock()

    @agent
    def bill(run, month):
        tries.append(month)
        if tries.count(month) == 1:
            raise ConnectionError
        run.again(month + 1)

    with System(log_path, [bill], clock=clock, shared=True) as system:
        system.start(bill, 1)
        clock.advance(0)
        backend = RemoteBackend(log_path)
        next(bulk.carry_out(backend, "retry", Filters(state="failed"), None, ""))
        clock.advance(0)
        list(bulk.carry_out(backend, "retry", Filters(state="failed"), None, ""))
        backend.close(0.0)
        clock.advance(0)
    assert tries == [1, 1, 2]


@pytest.mark.parametrize("has_host", [True, False])
def test_forgetting_by_label_leaves_nothing_of_that_customer(system, log_path, has_host):
    system.start("job", "fine", id="c1", labels={"who": "Zelda Ravenscroft"}).result(PATIENCE)
    system.start("job", "Zelda's own", id="c2", labels={"who": "Zelda Ravenscroft"})
    system.graph("c2").reconcile_and_wait(PATIENCE)
    if not has_host:
        system.close()
    done = cli_json("forget", log_path, "--label", "who=Zelda Ravenscroft", "--yes")
    assert ids(done["runs"]) == ["c2", "c1"]
    partly = cli_json("forget", log_path, "--label", "tenant=beta", "--yes", code=2)
    assert (ids(partly["runs"]), ids(partly["left_alone"])) == (["b1"], ["b2"])
    if has_host:
        verify(system.log)
        system.close()
    cli("verify", log_path)
    assert not any(b"Zelda" in each.read_bytes() for each in log_path.iterdir() if each.is_file())


def test_cancel_takes_a_run_or_filters(system, log_path):
    assert cli_json("cancel", log_path, "--graph", "a1")["had_ended"]
    assert not cli_json("cancel", log_path, "--graph", "b2", "--by", "ops")["had_ended"]
    system.start("job", "ask", id="b3", labels={"tenant": "beta"}).graph.reconcile_and_wait(
        PATIENCE
    )
    system.graph("b2").reconcile_and_wait(PATIENCE)
    done = cli_json("cancel", log_path, "--label", "tenant=beta", "--yes")
    assert (ids(done["runs"]), ids(done["left_alone"])) == (["b3"], ["b2", "b1"])
    system.graph("b3").reconcile_and_wait(PATIENCE)
    assert ids(cli_json("list", log_path, "--state", "cancelled")["items"]) == ["b3", "b2"]
    assert "was cancelled" in cli("status", log_path, "--graph", "b2").stdout


def test_fork_starts_a_new_run(system, log_path):
    assert cli_json("fork", log_path, "--graph", "a1", "call", "--id", "f")["id"] == "f"
    assert system.handle("f").result(PATIENCE) == "fine"
    assert "copied by the fork" in cli("why", log_path, "--graph", "f", "job").stdout
    assert "has no step 'x'" in cli("fork", log_path, "--graph", "a1", "x", code=2).stderr


def test_post_takes_a_run_or_a_topic(system, log_path):
    for target in (("--graph", "b2"), ("--topic", "orders")):
        posts = [cli_json("post", log_path, *target, "[1]", "--key", "k") for _ in range(2)]
        assert [each["created"] for each in posts] == [True, False]
    assert "has ended" in cli("post", log_path, "--graph", "a1", "1", code=2).stderr
    assert "either --graph or --topic" in cli("post", log_path, "1", code=2).stderr


def test_the_inbox_lists_a_run_that_a_budget_on_its_labels_holds(system, log_path):
    system.set_budget({"tenant": "acme"}, usd=0)
    held = system.start("job", "fine", id="held", labels={"tenant": "acme"})
    held.graph.reconcile_and_wait(PATIENCE)
    shown = cli("inbox", log_path).stdout
    assert "a budget on its labels is spent; waits for system.set_budget; it holds 1 item" in shown
    assert "3 things wait for a person." in shown
