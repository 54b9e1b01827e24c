"""The control store: schedule updates."""

import itertools

import pytest
from support import refused
from support.contract import begin, claim, complete, job, writes_nothing

from graphfold.actors import Finish, RunEvent, Source, Stop, Work
from graphfold.projections import project_schedule, replay

SOURCE = Source("session", "run", "turn", "call")


def statuses(store):
    return {work.work_id: work.status for work in replay(store.log, "g").schedule.work}


def test_revisions_run_from_one_in_each_graph(store):
    assert store.revision("g") == 0
    rows = [store.commit_schedule_update(g, [job(w)]) for g, w in ("ga", "gb", "ha", "gc")]
    assert [(row.revision, row.created) for row in rows] == [(n, True) for n in (1, 2, 1, 3)]
    assert len({row.update_id for row in rows}) == 4


def test_an_update_keeps_its_source_author_and_content(store):
    store.commit_schedule_update("g", [job("old")])
    row = store.commit_schedule_update(
        "g", [job("a")], [Stop("old", "outdated")], source=SOURCE, by="planner", reason="new facts"
    )
    assert (row.source, row.by, row.reason) == (SOURCE, "planner", "new facts")
    assert [work.work_id for work in row.add_work] == ["a"]
    assert [(stop.work_id, stop.reason) for stop in row.stop] == [("old", "outdated")]
    assert row.update_id.startswith("graph_update_")
    assert row.fingerprint.startswith("sha256:")


@pytest.mark.parametrize(
    ("first", "again"),
    [
        ({"source": SOURCE}, {"source": SOURCE}),
        ({"source": SOURCE}, {"source": Source("session", "run", "another turn", "call")}),
        ({"source": SOURCE, "update_id": "u"}, {"source": SOURCE, "update_id": "v"}),
        ({"source": SOURCE, "update_id": "u"}, {"key": "elsewhere", "update_id": "u"}),
        ({"update_id": "u"}, {"update_id": "u"}),
        ({"key": "k"}, {"key": "k"}),
    ],
)
def test_a_known_id_or_source_is_a_duplicate_or_a_conflict(open_store, first, again):
    stored = open_store().commit_schedule_update("g", [job("a")], **first)
    store = open_store()
    store.commit_schedule_update("g", [job("later")])
    with writes_nothing(store.log):
        repeat = store.commit_schedule_update("g", [job("a")], **again)
        with refused("schedule_update_conflict"):
            store.commit_schedule_update("g", [job("a", instruction="other")], **again)
        with refused("schedule_update_conflict"):
            store.commit_schedule_update("g", [job("b")], **again)
    assert not repeat.created
    assert repeat == store.get_schedule_update("g", stored.update_id)
    assert (repeat.revision, repeat.source) == (1, stored.source)


def test_another_session_run_tool_call_or_graph_is_another_source(store):
    sources = [SOURCE, *(Source(*ids) for ids in ("xrtc", "sxtc", "srtx", "srtc"))]
    for number, source in enumerate(sources):
        assert store.commit_schedule_update("g", [job(f"w{number}")], source=source).created
    assert store.commit_schedule_update("h", [job("other")], source=SOURCE).created


def test_the_order_of_keys_in_args_is_not_content(store):
    store.commit_schedule_update("g", [job("a", args={"x": 1, "y": 2})], key="k")
    for key in ("k", None):
        again = store.commit_schedule_update("g", [job("a", args={"y": 2, "x": 1})], key=key)
        assert not again.created


def test_without_a_key_what_was_submitted_is_dropped(store):
    store.commit_schedule_update("g", [job("a"), job("b")], [Stop("b")])
    with writes_nothing(store.log):
        assert not store.commit_schedule_update("g", [job("a"), job("b")], [Stop("b")]).created
    row = store.commit_schedule_update("g", [job("a"), job("c")], [Stop("b")])
    assert ([work.work_id for work in row.add_work], row.stop) == (["c"], ())
    store.commit_schedule_update("g", finish=Finish([], "done"))
    with writes_nothing(store.log):
        assert not store.commit_schedule_update("g", [job("a")]).created
        assert not store.commit_schedule_update("g", finish=Finish([], "done")).created


@pytest.mark.parametrize(
    ("reason", "update"),
    [
        ("empty_update", {}),
        ("finish_with_work", {"add_work": [job("x")], "finish": Finish()}),
        ("duplicate_work_id", {"add_work": [job("x"), job("x")]}),
        ("duplicate_work_id", {"add_work": [job("a")], "key": "new"}),
        ("duplicate_work_id", {"add_work": [job("a", instruction="changed")]}),
        ("unknown_work", {"add_work": [job("x")], "stop": [Stop("nothing")]}),
        ("unknown_work", {"stop": [Stop("nothing", cascade=True)]}),
        ("unknown_work", {"add_work": [job("x", replaces="nothing")]}),
        ("unknown_work", {"add_work": [Work("x", operator="nothing")]}),
        ("unknown_work", {"add_work": [job("x", after=["a", "nothing"])]}),
        ("record_not_found", {"add_work": [job("x", input_ids=["nothing"])]}),
        ("already_replaced", {"add_work": [job("x", replaces="old")]}),
        ("already_replaced", {"add_work": [job("x", replaces="a"), job("y", replaces="a")]}),
        ("cycle", {"add_work": [job("x", after=["x"])]}),
        ("cycle", {"add_work": [job("x", after=["y"]), job("y", after=["x"])]}),
        ("cycle", {"add_work": [job("x", replaces="x")]}),
        ("cycle", {"add_work": [job("x", replaces="y"), job("y", replaces="x")]}),
        ("cycle", {"add_work": [job("x", operator="y"), job("y", operator="x")]}),
        ("cycle", {"add_work": [job("x", replaces="a", after=["a"])]}),
        ("cycle", {"add_work": [job("x", replaces="a", after=["b"])]}),
        ("cycle", {"add_work": [job("x", replaces="new", after=["old"])]}),
        ("result_not_committed", {"finish": Finish(["nothing"])}),
        ("result_not_committed", {"finish": Finish(["a"])}),
    ],
)
def test_a_bad_update_is_refused_whole(store, reason, update):
    store.commit_schedule_update(
        "g", [job("a"), job("b", after=["a"]), job("old"), job("new", replaces="old")]
    )
    before = replay(store.log, "g")
    with writes_nothing(store.log), refused(reason):
        store.commit_schedule_update("g", **update)
    assert store.commit_schedule_update("g", [job("x"), job("y")]).revision == 2
    assert replay(store.log, "g", at=before.position) == before


@pytest.mark.parametrize(
    ("links", "loop"),
    [
        (["xx"], "'x' → 'x'"),
        (["xy", "yz", "zx"], "'x' → 'y' → 'z' → 'x'"),
        (["tx", "xy", "yx"], "'x' → 'y' → 'x'"),
    ],
)
def test_follow_ups_of_each_other_are_refused_by_name(store, links, loop):
    with writes_nothing(store.log), refused("cycle", loop):
        store.commit_schedule_update("g", [job(name, operator=owner) for name, owner in links])


def test_a_cycle_is_judged_after_resolving_replaces(store):
    store.commit_schedule_update("g", [job("a"), job("b", after=["a"])])
    turned_round = [job("b2", replaces="b"), job("a2", replaces="a", after=["b"])]
    assert store.commit_schedule_update("g", turned_round).created
    assert replay(store.log, "g").readiness.runnable == ("b2",)


def test_after_may_name_work_later_in_the_update(store):
    store.commit_schedule_update("g", [job("b", after=["a"]), job("a")])
    assert replay(store.log, "g").readiness.runnable == ("a",)


def test_replaces_marks_its_target_superseded_and_a_stop_wins(store):
    store.commit_schedule_update("g", [job("a"), job("b"), job("c")])
    store.commit_schedule_update("g", stop=[Stop("b")])
    store.commit_schedule_update("g", [job(f"{name}2", replaces=name) for name in "abc"])
    store.commit_schedule_update("g", stop=[Stop("c")])
    assert statuses(store) == {
        "a": "superseded",
        "b": "stopped",
        "c": "stopped",
        **dict.fromkeys(["a2", "b2", "c2"], "requested"),
    }


@pytest.mark.parametrize("drafts", [1, 3])
def test_a_cascade_from_replaced_work_reaches_work_that_named_it_later(store, drafts):
    names = ["old", *(f"draft{number}" for number in range(drafts))]
    store.commit_schedule_update("g", [job("old")])
    for replaced, name in itertools.pairwise(names):
        store.commit_schedule_update("g", [job(name, replaces=replaced)])
    store.commit_schedule_update(
        "g",
        [job("late", after=["old"]), job("later", after=["late"]), job("own", after=names[-1:])],
    )
    store.commit_schedule_update("g", stop=[Stop("old", cascade=True)])
    stopped = [name for name, status in statuses(store).items() if status == "stopped"]
    assert stopped == ["old", "late", "later"]


def test_a_finish_takes_record_ids_and_work_ids(store):
    store.commit_schedule_update("g", [job("a"), job("b")])
    terminal = complete(store, "a")
    (emitted,) = store.commit_runtime_events("g", begin(store, "b"), 1, [RunEvent("1", "emitted")])
    with refused("result_not_committed", "'b'"):
        store.commit_schedule_update("g", finish=Finish(["b"]))
    row = store.commit_schedule_update("g", finish=Finish(["a", emitted.record_id], "enough"))
    assert row.finish.record_ids == (terminal, emitted.record_id)
    assert replay(store.log, "g").schedule.finish == row.finish


def test_a_finish_cannot_name_a_record_of_another_graph(store):
    for graph_id in "gh":
        store.commit_schedule_update(graph_id, [job("a")])
    foreign = complete(store, "a", graph_id="h")
    with refused("result_not_committed"):
        store.commit_schedule_update("g", finish=Finish([foreign]))


def test_a_finish_blocks_new_updates_provisions_and_claims(store):
    store.commit_schedule_update("g", [job("bare"), job("provisioned")])
    store.provision_operator("g", "provisioned", 1)
    store.commit_schedule_update("g", finish=Finish())
    with writes_nothing(store.log):
        for update in ({"add_work": [job("x")]}, {"stop": [Stop("bare")]}):
            with refused("schedule_closed"):
                store.commit_schedule_update("g", **update)
        with refused("schedule_closed"):
            store.commit_schedule_update("g", finish=Finish([], "again"))
        with refused("schedule_closed"):
            store.provision_operator("g", "bare", 2)
        with refused("schedule_closed"):
            store.claim_intent_at_schedule_revision("g", "provisioned", 2)


def test_a_finish_blocks_nothing_else(store):
    store.commit_schedule_update("g", [job("a"), job("b")], key="plan")
    a, b = claim(store, "a"), claim(store, "b")
    store.commit_schedule_update("g", finish=Finish())
    assert not store.commit_schedule_update("g", [job("a"), job("b")], key="plan").created
    assert not store.provision_operator("g", "a", 2).created
    assert store.claim_intent_at_schedule_revision("g", "a", 2).run_id == a.run_id
    assert store.begin_intent_execution("g", a.intent_id, 2).changed
    assert store.rearm_intent("g", a.intent_id, 2).changed
    assert store.begin_intent_execution("g", a.intent_id, 2).changed
    assert store.commit_runtime_events("g", a.intent_id, 2, [RunEvent("e", "completed")])[0].created
    assert store.cancel_intent_execution("g", b.intent_id, 2, "not needed").changed
    assert store.claim_supervisor_wake("g", "w").created


def test_the_listed_updates_project_to_the_replayed_schedule(store):
    store.commit_schedule_update("g", [job("a"), job("b", after=["a"]), job("c")])
    store.commit_schedule_update("h", [job("other")])
    store.commit_schedule_update("g", [job("c2", replaces="c")], [Stop("a", "no", cascade=True)])
    store.commit_schedule_update("g", finish=Finish())
    updates = store.list_schedule_updates("g")
    assert [update.revision for update in updates] == [1, 2, 3]
    assert [store.get_schedule_update("g", update.update_id) for update in updates] == updates
    assert project_schedule("g", updates) == replay(store.log, "g").schedule


def test_reads_of_what_is_not_there_are_empty_and_write_nothing(store):
    with writes_nothing(store.log):
        for name in ("schedule_update", "provision", "claim", "supervisor_wake"):
            assert getattr(store, f"get_{name}")("g", "nothing") is None
            assert getattr(store, f"list_{name}s")("g") == []
    assert store.log.graph_ids() == []


def test_store_errors_reach_a_graphs_caller_unchanged(open_system):
    system = open_system({"echo": print})
    errors = []
    for commit in (
        lambda **update: system.store.commit_schedule_update("g", **update),
        system.graph("g").schedule_update,
    ):
        with pytest.raises(Exception, match="nothing") as caught:
            commit(stop=[Stop("nothing")])
        errors.append((caught.type, caught.value.reason, str(caught.value)))
    assert errors[0] == errors[1]
