"""`verify` refuses each event of a run's history that breaks its rule, under a sound chain."""

import pytest
from msgspec.structs import replace
from support.audit import damage_in, find, read_segments, verified, write_segments
from support.history_graph import run_history_graph

from graphfold.eventlog import events as ev
from graphfold.eventlog.payloads import digest


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    path = tmp_path_factory.mktemp("history") / "log"
    run_history_graph(path)
    return path


def test_the_history_as_it_happened_passes(history, tmp_path):
    rewritten = write_segments(tmp_path / "rewritten", read_segments(history))
    assert verified(rewritten).head == verified(history).head


@pytest.mark.parametrize(
    ("kind", "work_id", "change", "cause"),
    [
        (ev.StepBegun3, "charge", {"attempt": 2}, "stale_attempt"),
        (ev.StepEnded3, "stream", {"tries": 2}, "miscounts its tries"),
        (ev.StepEnded3, "stream", {"fatal": True}, "in two ways at once"),
        (ev.StepEnded3, "stream", {"outcome_unknown": True}, "no confirm step"),
        (ev.StepEnded3, "stream", {"next_try": float("inf")}, "impossible time"),
        (ev.StepEnded3, "stream", {"took": -1.0}, "impossible time"),
        (ev.StepEnded3, "stream", {"origin": ev.Origin(seen=99)}, "outside its history"),
        (ev.WaitOpened3, "typed", {"schema": ev.Shared(1, b"")}, "not of its kind"),
        (ev.StepEnded3, "redone", {"next_try": 1.0}, "in two ways at once"),
        (ev.StepEnded3, "redone", {"stands": True}, "in two ways at once"),
        (ev.WaitOpened3, "redone", {"name": "quote"}, "duplicate_step"),
        (ev.WaitOpened3, "typed", {"kind": "sleep"}, "not of its kind"),
        (ev.GaveUp, "fall_back", {"attempt": 2}, "stale_attempt"),
        (ev.FailureStands, "checkout", {"name": "wallet"}, "does not apply"),
        (ev.Patched, "patch", {"from_call": 0}, "does not apply"),
        (ev.AnswerSetAside, "typed", {"answered_at": 1}, "does not apply"),
        (ev.AnswerSetAside, "typed", {"name": "other"}, "does not apply"),
        (ev.PathChanged, "new_step", {"recorded": "audit"}, "no such 'audit' to retrace"),
        (ev.PathChanged, "new_step", {"wanted": None}, "to retrace"),
        (ev.PathChanged, "new_step", {"change": "not_given_up", "wanted": None}, "to retrace"),
        (ev.PathChanged, "new_step", {"attempt": 1}, "stale_attempt"),
        (ev.Retracted, "stream", {"positions": (1,)}, "that count are retracted"),
        (ev.Retracted, "stream", {"positions": ()}, "that count are retracted"),
        (ev.AttemptRearmed, "charge", {"cause": "outcome_unknown"}, "safe to repeat"),
    ],
)
def test_a_forged_field_fails(history, tmp_path, kind, work_id, change, cause):
    segments = read_segments(history)
    segment, offset, position = find(segments, kind, work_id, "g")
    segment.events[offset] = replace(segment.events[offset], **change)
    damage = damage_in(write_segments(tmp_path / "forged", segments))
    assert (damage.position, cause in damage.problem) == (position, True), damage


@pytest.mark.parametrize(
    ("kind", "work_id", "then", "cause"),
    [
        (ev.GaveUp, "ask_two", lambda same: same, "does not apply"),
        (ev.FailureStands, "checkout", lambda same: same, "does not apply"),
        (ev.Patched, "patch", lambda same: same, "does not apply"),
        (ev.AnswerSetAside, "typed", lambda same: replace(same, payload=None), "does not apply"),
        (ev.Retracted, "stream", lambda same: same, "that count are retracted"),
        (ev.PathChanged, "new_step", lambda same: same, "stale_attempt"),
        (ev.GaveUp, "ask_two", lambda _: ev.Answered("ask_two", "ann"), "answer_too_late"),
        (
            ev.GaveUp,
            "fall_back",
            lambda _: ev.StepBegun3("fall_back", 1, "primary"),
            "begins after it was given up",
        ),
        (
            ev.StepEnded3,
            "redone",
            lambda _: ev.FailureStands("redone", 1, "quote"),
            "does not apply",
        ),
        (ev.StepEnded3, "poll", lambda _: ev.BecameDue("poll", "fetch"), "is due"),
        (
            ev.StepBegun3,
            "charge",
            lambda _: ev.PathChanged("charge", 1, "returned", "charge"),
            "outcome unknown",
        ),
    ],
)
def test_an_event_that_cannot_come_next_fails(history, tmp_path, kind, work_id, then, cause):
    segments = read_segments(history)
    segment, offset, position = find(segments, kind, work_id, "g")
    segment.events[offset + 1 :] = [then(segment.events[offset])]
    segment.payloads = [row for row in segment.payloads if row[0] <= position]
    forged = write_segments(tmp_path / "forged", segments[: segments.index(segment) + 1])
    damage = damage_in(forged)
    assert (damage.position, cause in damage.problem) == (position + 1, True), damage


@pytest.mark.parametrize(
    ("kind", "work_id", "content"),
    [
        (ev.AnswerSetAside, "typed", b'["not text"]'),
        (ev.PathChanged, "other_question", b"{not json"),
        (ev.StepEnded3, "poll", b'"not an error"'),
    ],
)
def test_content_of_another_form_fails(history, tmp_path, kind, work_id, content):
    segments = read_segments(history)
    segment, offset, position = find(segments, kind, work_id, "g")
    segment.events[offset] = replace(segment.events[offset], payload=digest(content))
    segment.payloads = sorted((dict(segment.payloads) | {position: content}).items())
    damage = damage_in(write_segments(tmp_path / "forged", segments))
    assert (damage.position, "not of the form" in damage.problem) == (position, True), damage
