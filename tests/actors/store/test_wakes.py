"""The control store: supervisor wakes and their attempts."""

import pytest
from msgspec.structs import replace
from support import refused
from support.contract import job, writes_nothing

from graphfold.actors import Finish

OPEN = ("pending", "running", "waiting_permission", "retryable_failed")
FINAL = ("delivered", "superseded", "exhausted")
OUTCOMES = ("waiting_permission", "delivered", "superseded", "retryable_failed")


def wake_in(store, status, wake_id="w", graph_id="g", **options):
    row = store.claim_supervisor_wake(graph_id, wake_id, **options)
    if status != "pending":
        row = store.begin_supervisor_wake_attempt(graph_id, wake_id, "first")
    if status not in ("pending", "running"):
        outcome = "retryable_failed" if status == "exhausted" else status
        row = store.complete_supervisor_wake_attempt(graph_id, wake_id, "first", outcome)
    if status == "exhausted":
        row = store.exhaust_supervisor_wake(graph_id, wake_id, "gave up")
    assert (row.status, row.created) == (status, True)
    return replace(row, created=False)


@pytest.mark.parametrize("status", OPEN + FINAL)
def test_a_wake_is_claimed_once(open_store, status):
    stored = wake_in(open_store(), status)
    store = open_store()
    with writes_nothing(store.log):
        assert store.claim_supervisor_wake("g", "w") == stored
    assert stored.root_session_id == "g"
    assert [store.get_supervisor_wake("g", "w")] == store.list_supervisor_wakes("g") == [stored]


@pytest.mark.parametrize("status", OPEN + FINAL)
def test_an_attempt_acquires_only_a_pending_or_failed_wake(store, status):
    wake_in(store, status)
    position = store.log.position
    row = store.begin_supervisor_wake_attempt("g", "w", "next")
    acquires = status in ("pending", "retryable_failed")
    assert (row.created, row.status) == (acquires, "running" if acquires else status)
    assert (store.log.position > position) == acquires


def test_a_known_attempt_id_is_a_duplicate(store):
    stored = wake_in(store, "retryable_failed")
    with writes_nothing(store.log):
        assert store.begin_supervisor_wake_attempt("g", "w", "first") == stored


def test_an_attempt_acquires_only_below_max_attempts(store):
    wake_in(store, "retryable_failed")
    assert not store.begin_supervisor_wake_attempt("g", "w", "next", max_attempts=1).created
    row = store.begin_supervisor_wake_attempt("g", "w", "next", max_attempts=2)
    assert [(attempt.attempt_id, attempt.status) for attempt in row.attempts] == [
        ("first", "retryable_failed"),
        ("next", "running"),
    ]


def test_max_attempts_is_a_safe_positive_integer(store):
    wake_in(store, "pending")
    for bad in (0, -1, 1.5, True, "3", 2**53):
        with writes_nothing(store.log), refused("invalid_argument", "max_attempts"):
            store.begin_supervisor_wake_attempt("g", "w", "a", max_attempts=bad)
    assert store.begin_supervisor_wake_attempt("g", "w", "a", max_attempts=2**53 - 1).created


@pytest.mark.parametrize("outcome", OUTCOMES)
@pytest.mark.parametrize("status", ("running", *OUTCOMES))
def test_only_an_open_attempt_is_completed(store, status, outcome):
    stored = wake_in(store, status)
    if outcome == status:
        with writes_nothing(store.log):
            assert store.complete_supervisor_wake_attempt("g", "w", "first", outcome) == stored
    elif status in ("running", "waiting_permission"):
        assert store.complete_supervisor_wake_attempt("g", "w", "first", outcome).status == outcome
    else:
        with writes_nothing(store.log), refused("wake_conflict"):
            store.complete_supervisor_wake_attempt("g", "w", "first", outcome)


def test_only_the_current_attempt_is_completed(store):
    wake_in(store, "retryable_failed")
    store.begin_supervisor_wake_attempt("g", "w", "next")
    for attempt_id in ("first", "nothing"):
        with writes_nothing(store.log), refused("wake_conflict", attempt_id):
            store.complete_supervisor_wake_attempt("g", "w", attempt_id, "delivered")
    with refused("invalid_argument", "outcome"):
        store.complete_supervisor_wake_attempt("g", "w", "next", "exhausted")


@pytest.mark.parametrize("status", [*OPEN[:3], *FINAL[:2]])
def test_only_a_failed_wake_is_exhausted(store, status):
    wake_in(store, status)
    with writes_nothing(store.log), refused("wake_conflict", status):
        store.exhaust_supervisor_wake("g", "w", "gave up")


def test_exhausting_is_idempotent_and_needs_a_reason(store):
    wake_in(store, "retryable_failed")
    with refused("invalid_argument"):
        store.exhaust_supervisor_wake("g", "w", "")
    with refused("invalid_reason"):
        store.exhaust_supervisor_wake("g", "w", "x" * 4001)
    assert store.exhaust_supervisor_wake("g", "w", "x" * 4000).created
    with writes_nothing(store.log):
        again = store.exhaust_supervisor_wake("g", "w", "later")
    assert (again.created, again.status, again.ended_because) == (False, "exhausted", "x" * 4000)


def test_superseding_skips_final_wakes_and_counts_the_rest(store):
    for status in OPEN + FINAL:
        wake_in(store, status, wake_id=status)
    assert store.supersede_supervisor_wakes(["g"], "moved on") == len(OPEN)
    assert {row.wake_id: row.status for row in store.list_supervisor_wakes("g")} == {
        **dict.fromkeys(OPEN, "superseded"),
        **{status: status for status in FINAL},
    }
    with writes_nothing(store.log):
        assert store.supersede_supervisor_wakes(["g"], "moved on") == 0
    with refused("wake_conflict"):
        store.complete_supervisor_wake_attempt("g", "running", "first", "delivered")


def test_superseding_goes_by_root_session_and_graph(store):
    for graph_id in "ghi":
        for root in ("one", "two"):
            wake_in(store, "pending", root, graph_id, root_session_id=root)
    assert store.supersede_supervisor_wakes([], "no root") == 0
    assert store.supersede_supervisor_wakes(["one"], "no graph", graph_ids=[]) == 0
    assert store.supersede_supervisor_wakes(["one", "two"], "one graph", graph_ids=["g"]) == 2
    assert store.supersede_supervisor_wakes(["one"], "one root") == 2
    left = [(row.graph_id, row.root_session_id) for row in store.recover_supervisor_wakes()]
    assert left == [("h", "two"), ("i", "two")]


def test_recovery_lists_open_wakes_and_changes_nothing(open_store):
    store = open_store()
    rows = [wake_in(store, status, wake_id=status) for status in OPEN + FINAL]
    store = open_store()
    with writes_nothing(store.log):
        assert store.recover_supervisor_wakes() == rows[: len(OPEN)]


def test_a_finish_supersedes_open_wakes(store):
    store.commit_schedule_update("g", [job("a")])
    for status in OPEN:
        wake_in(store, status, wake_id=status)
    store.commit_schedule_update("g", finish=Finish())
    assert [row.status for row in store.list_supervisor_wakes("g")] == ["superseded"] * len(OPEN)


def test_an_unknown_wake_is_not_found(store):
    for step in (
        lambda: store.begin_supervisor_wake_attempt("g", "nothing", "a"),
        lambda: store.complete_supervisor_wake_attempt("g", "nothing", "a", "delivered"),
        lambda: store.exhaust_supervisor_wake("g", "nothing", "why"),
    ):
        with refused("wake_not_found", "nothing"):
            step()
