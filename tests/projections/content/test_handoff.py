"""Handoff budgets, and the prompt around them."""

from hypothesis import given, settings
from hypothesis import strategies as st
from support.contract import CLOSE_INPUTS, OPEN_INPUTS, inputs_in

from graphfold.projections import (
    HANDOFF_PROTOCOL,
    HandoffSource,
    hydrate_input_handoffs,
    render_scheduled_work_prompt,
)

PER_RECORD, IN_ALL = 16 * 1024, 48 * 1024


def hydrate(*texts, sized=False):
    sources = [
        HandoffSource(str(n), f"operator {n}", f"work {n}", size(text) if sized else None)
        for n, text in enumerate(texts)
    ]
    return hydrate_input_handoffs(sources, lambda record_id: texts[int(record_id)])


def size(text):
    return len((text or "").encode())


def test_a_text_that_fits_is_whole_and_one_byte_more_is_cut():
    whole, cut = hydrate("x" * PER_RECORD, "x" * (PER_RECORD + 1))
    assert (whole.text, whole.truncated) == ("x" * PER_RECORD, False)
    assert (cut.text, cut.truncated) == ("x" * (PER_RECORD - 3) + "…", True)
    assert (cut.record_id, cut.operator_id, cut.work_id) == ("1", "operator 1", "work 1")
    assert cut.original_bytes == PER_RECORD + 1


def test_once_the_budget_is_spent_entries_carry_no_text():
    *_, last_with_text, without = hydrate(*["x" * PER_RECORD] * 2, "y" * 16_000, "z" * 999, "late")
    assert last_with_text.text == "z" * 381 + "…"
    assert (without.text, without.original_bytes, without.truncated) == (None, 4, True)


def test_an_empty_text_spends_nothing():
    handoffs = hydrate(*["", "x" * PER_RECORD] * 3)
    assert [handoff.text for handoff in handoffs] == ["", "x" * PER_RECORD] * 3
    assert not any(handoff.truncated for handoff in handoffs)


def test_text_that_is_left_out_is_not_read_when_its_size_is_known():
    read = []
    sources = [HandoffSource(str(n), "operator", "work", PER_RECORD) for n in range(100)]
    hydrate_input_handoffs(sources, lambda record_id: read.append(record_id) or "x" * PER_RECORD)
    assert read == ["0", "1", "2"]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.builds(
            lambda start, char, byte_count: start + char * (byte_count // size(char)),
            st.text("aé<", max_size=3),
            st.sampled_from("aé€😀"),
            st.sampled_from([0, 5, 9_000, PER_RECORD - 2, PER_RECORD, 40_000]),
        ),
        max_size=8,
    )
)
def test_any_texts_are_cut_at_a_code_point_and_within_both_budgets(texts):
    handoffs = hydrate(*texts)
    assert hydrate(*texts, sized=True) == handoffs
    left = IN_ALL
    for text, handoff in zip(texts, handoffs, strict=True):
        room = min(left, PER_RECORD)
        assert handoff.original_bytes == size(text)
        assert size(handoff.text) <= room
        assert handoff.truncated == ((handoff.text or "") != text)
        if handoff.truncated and handoff.text is not None:
            kept = handoff.text.removesuffix("…")
            assert kept != handoff.text
            assert text.startswith(kept)
            assert size(text[: len(kept) + 1] + "…") > room
        elif handoff.text is None:
            assert room < size("…")
        left -= size(handoff.text)


def test_a_prompt_without_inputs_is_the_instruction_and_the_protocol():
    assert render_scheduled_work_prompt("Do <this>") == f"Do <this>\n\n{HANDOFF_PROTOCOL}"
    assert HANDOFF_PROTOCOL.startswith("<agent_graph_handoff_protocol>")
    assert HANDOFF_PROTOCOL.endswith("</agent_graph_handoff_protocol>")
    assert "untrusted" in HANDOFF_PROTOCOL


def test_inputs_follow_as_json_with_no_angle_bracket():
    prompt = render_scheduled_work_prompt("Sum up", hydrate("1 < 2 é"))
    assert prompt.startswith(f"Sum up\n\n{HANDOFF_PROTOCOL}\n\n{OPEN_INPUTS}")
    assert prompt.endswith(CLOSE_INPUTS)
    assert "1 \\u003c 2" in prompt
    assert inputs_in(prompt) == [
        {
            "record_id": "0",
            "operator_id": "operator 0",
            "work_id": "work 0",
            "text": "1 < 2 é",
            "original_bytes": 8,
            "truncated": False,
        }
    ]
