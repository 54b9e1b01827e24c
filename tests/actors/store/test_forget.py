"""What a forget erases, what it keeps, and when it is refused."""

import pytest
from support import refused
from support.audit import cli, verified
from support.erasure import AGENTS, EVER, files_with, run_graph

from graphfold.actors import Finish, Retry, RunEvent, Stop, Work
from graphfold.actors.store import erasure
from graphfold.eventlog.errors import Erased
from graphfold.projections import replay, verify

LONG = "a long instruction " * 500


def talkative(run):
    """Each kind of content has its own text, none of which is in a name."""
    mark = run.args["mark"]
    run.note(f"{mark}-note")
    run.emit(f"{mark}-partial", partial=True)
    run.emit(f"{mark}-emit")
    run.step("think", lambda: f"{mark}-step" * 1000)
    if run.attempt == 1:
        raise ValueError(f"{mark}-traceback")
    run.wait("review", ask=f"{mark}-ask")
    run.call("help", Work("child", "echo", f"{mark}-child"))
    return f"{mark}-output"


KINDS = ["instruction", "note", "partial", "emit", "step", "traceback", "ask", "answer", "child"]
KINDS += ["output", "redone"]


def talk(graph, mark):
    work = Work(
        mark[0], "talk", f"{mark}-instruction", args={"mark": mark}, retry=Retry(2, delay=0)
    )
    graph.schedule_update([work])
    graph.reconcile_and_wait()
    graph.send(work.work_id, "review", f"{mark}-answer")
    graph.reconcile_and_wait()
    assert graph.output(work.work_id) == f"{mark}-output"
    graph.redo(work.work_id, instruction=f"{mark}-redone")
    graph.reconcile_and_wait()
    graph.send(work.work_id, "review", f"{mark}-answer")
    assert graph.reconcile_and_wait().status == "reconciled"


@pytest.mark.parametrize("work_id", ["s", None])
def test_after_forget_and_compact_no_file_has_a_byte_of_it(open_system, log_path, work_id):
    system = open_system({"talk": talkative, **AGENTS})
    graph = system.graph("g")
    talk(graph, "secret")
    talk(system.graph("other") if work_id is None else graph, "public")
    head = system.log.head
    assert all(files_with(log_path, f"secret-{kind}") for kind in KINDS)
    assert graph.forget(work_id) > len(KINDS)
    system.close()
    cli("compact", log_path)
    assert not files_with(log_path, "secret")
    assert all(files_with(log_path, f"public-{kind}") for kind in KINDS)
    assert verified(log_path, head).noted_head_proves_from == 1


def test_stored_prompts_that_quote_it_go_too(store, log_path):
    store.commit_schedule_update(
        "g", [Work("a", "x"), Work("reader", "x", after=["a"]), Work("bystander", "x")]
    )
    for work_id, prompt in {"a": "own", "reader": "it said secret", "bystander": "public"}.items():
        store.provision_operator("g", work_id, 1)
        claim = store.claim_intent_at_schedule_revision("g", work_id, 1, prompt=f"{prompt} prompt")
        store.begin_intent_execution("g", claim.intent_id, 1)
        end = RunEvent("end", "completed", f"{work_id} said")
        store.commit_runtime_events("g", claim.intent_id, 1, [end])
    store.close()
    cli("forget", log_path, "--graph", "g", "a")
    cli("compact", log_path)
    texts = ["own prompt", "secret prompt", "a said", "reader said", "public prompt"]
    assert [text for text in texts if files_with(log_path, text)] == texts[3:]
    assert verified(log_path).erased_payloads == 3


def test_structure_stays_and_reading_says_who_erased_it(open_system):
    work = [Work("a", "echo", "one"), Work("b", "echo", "two", after=["a"])]
    system = open_system(AGENTS)
    graph = run_graph(system, "g", *work)
    before = graph.view()
    assert graph.forget("a", by="privacy", reason="request 112") == 2
    position = system.log.position
    assert graph.forget("a") == 0
    assert system.log.position == position
    system = open_system(AGENTS)
    graph = system.graph("g")
    with refused("content_erased", "by privacy", "request 112"):
        graph.output("a")
    assert graph.output("b") == "notes on two"
    erased, kept = graph.work("a"), graph.work("b")
    assert (erased.state, erased.instruction, erased.erased) == ("completed", "", True)
    assert (kept.instruction, kept.erased) == ("two", False)
    after = graph.view()
    assert (after.schedule, after.records) == (before.schedule, before.records)
    assert replay(system.log, "g", at=before.position) == before
    assert not graph.schedule_update(work).created
    assert graph.reconcile_and_wait().status == "reconciled"


@pytest.mark.parametrize(
    "reader",
    [
        Work("r", "echo", after=["a"], approval=True),
        Work("r", "echo", after=["a", "gate"]),
        Work("r", "echo", each="a", approval=True),
    ],
    ids=["ready", "waiting for another", "each"],
)
def test_it_is_refused_while_unfinished_work_reads_it(open_system, reader):
    system = open_system({"fan": lambda run: run.emit("x", key="k"), **AGENTS})
    gate = Work("gate", "echo", "g", approval=True)
    graph = run_graph(system, "g", Work("a", "fan"), Work("free", "echo", "f"), gate, reader)
    position = system.log.position
    for work_id, needed_by in (("a", "'r"), ("gate", "'gate'"), (None, "work '")):
        with refused("content_needed", needed_by):
            graph.forget(work_id)
    assert system.log.position == position
    assert graph.forget("free") == 2
    graph.schedule_update(stop=[Stop("r")])
    assert graph.forget("a") == 1


def test_a_child_is_needed_by_its_waiting_parent(open_system):
    def parent(run):
        run.call("help", Work("child", "echo", "x"))
        return run.wait("go")

    graph = run_graph(open_system({"parent": parent, **AGENTS}), "g", Work("p", "parent"))
    with refused("content_needed", "'p'"):
        graph.forget("p/help/child")


def test_a_traceback_can_be_erased_though_work_waits_behind_it(open_system):
    def leak(run):
        raise ValueError("key " + run.instruction)

    system = open_system({"leak": leak, **AGENTS})
    behind = [Work("b", "echo", after=["a"]), Work("c", "echo", after=["b"])]
    graph = run_graph(system, "g", Work("a", "leak", "sk-1"), *behind)
    assert graph.forget("a") == 2
    assert "erased" in graph.reconcile_and_wait().failures["a"]
    with refused("no_output", "was erased"):
        graph.output("a")
    assert verify(system.log).erased_payloads == 2


def test_later_work_that_needs_it_does_not_start_and_says_why(open_system):
    system = open_system(AGENTS)
    graph = run_graph(system, "g")
    graph.forget("w")
    graph.schedule_update([Work("late", "echo", after=["w"])])
    assert "was erased" in graph.reconcile_and_wait().failures["late"]
    graph.schedule_update(stop=[Stop("late")])
    graph.redo("w", instruction="anew", args=None)
    graph.reconcile_and_wait()
    assert graph.output("w") == "notes on anew"
    verify(system.log)


def test_forgotten_work_runs_again_only_with_new_content(open_system):
    system = open_system({"divide": lambda run: 1 / run.args})
    graph = run_graph(system, "g", Work("a", "divide", args=0))
    graph.forget("a")
    for again in (graph.retry, graph.redo, lambda name: graph.redo(name, args=1)):
        with refused("content_erased", "both a new instruction and new args"):
            again("a")
    graph.redo("a", instruction="", args=2)
    graph.reconcile_and_wait()
    assert graph.output("a") == 0.5


WAITERS = {
    "ask": lambda run: run.wait("q", ask="personal"),
    "delegate": lambda run: run.call("help", Work("child", "ask")),
}


@pytest.mark.parametrize("agent", WAITERS)
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_run_that_waits_can_be_stopped_and_forgotten_at_once(open_system, agent, is_finished):
    system = open_system(WAITERS)
    graph = run_graph(system, "g", Work("a", agent), Work("b", "ask", after=["a"]))
    if is_finished:
        graph.schedule_update(finish=Finish())
        with refused("schedule_closed"):
            graph.schedule_update(stop=[Stop("b")])
    with refused("content_needed"):
        graph.forget()
    assert graph.schedule_update(stop=[Stop("a", "asked to")], by="privacy").created
    assert graph.forget() > 0
    graph.reconcile_and_wait()
    assert (graph.work("a").state, graph.work("a").attempts) == ("stopped", 1)
    assert (graph.questions(), system.prune(EVER)) == ([], ["g"])
    verify(system.log)


def test_a_parent_whose_child_a_finish_holds_back_counts_as_finished(open_system):
    agents = {"parent": lambda run: run.call("c", Work("x", "echo", "personal", approval=True))}
    system = open_system(agents | AGENTS)
    graph = run_graph(system, "g", Work("p", "parent"))
    assert system.prune(EVER) == []
    graph.schedule_update(finish=Finish())
    graph.reconcile_and_wait()
    assert (graph.forget(), system.prune(EVER)) == (1, ["g"])


def test_each_work_takes_its_items_along_and_an_item_goes_alone(open_system):
    def fan(run):
        for key in "xy":
            run.emit(key, key=key)

    system = open_system({"fan": fan, **AGENTS})
    graph = run_graph(system, "g", Work("fan", "fan"), Work("all", "echo", "it", each="fan"))
    assert graph.forget("all/x") == 1
    assert graph.output("all/y") == "notes on it"
    assert graph.forget("all") == 2
    with pytest.raises(Erased):
        graph.output("all/y")
    verify(system.log)


def test_a_shared_instruction_goes_with_the_last_work_that_has_it(open_system, log_path):
    agents = {"size": lambda run: None if run.work_id != "again" else len(run.instruction)}
    system = open_system(agents)
    graph = run_graph(system, "g", *(Work(name, "size", LONG) for name in "abc"))
    for name in "aba":
        graph.forget(name)
    assert graph.work("c").instruction == LONG
    graph.forget("c")
    system.close()
    cli("compact", log_path)
    assert not files_with(log_path, LONG[:40])
    graph = run_graph(
        open_system(agents), "g", Work("again", "size", LONG), Work("d", "size", LONG)
    )
    assert graph.output("again") == len(LONG)
    verified(log_path)


def test_a_large_forget_takes_several_events(open_system, monkeypatch):
    monkeypatch.setattr(erasure, "POSITIONS_PER_EVENT", 3)
    system = open_system(AGENTS)
    graph = run_graph(system, "g", *(Work(f"w{n}", "echo", str(n)) for n in range(5)))
    position = system.log.position
    assert graph.forget() == verify(system.log).erased_payloads == 10
    assert system.log.position == position + 4


def test_a_forget_wakes_no_supervisor(open_system):
    turns = []
    system = open_system(AGENTS, supervisor=turns.append)
    graph = run_graph(system, "g")
    before = len(turns)
    graph.forget()
    graph.reconcile_and_wait()
    assert len(turns) == before > 0


def test_a_mistyped_id_is_refused(open_system):
    system = open_system(AGENTS)
    with refused("work_not_found"):
        run_graph(system, "g").forget("nobody")
    with refused("graph_not_found"):
        system.graph("typo").forget()
