"""All that a claim needs from outside the state: an operator, a prompt and fresh ids."""

from collections.abc import Callable, Sequence

from ...eventlog.errors import Erased
from ...eventlog.limits import check_id, invalid
from ...eventlog.payloads import encode_value
from ...projections.content.failures import ReadPayload, failure_of
from ...projections.content.handoff import Handoff
from ...projections.content.values import default_prompt, handoffs_of, instruction_of
from ..protocol.messages import Candidate, Preparation

Renderer = Callable[[str, Sequence[Handoff]], str]
# Gives the session id, or None to defer the work.
Provisioner = Callable[[Candidate], str | None]


def prepare(
    candidate: Candidate,
    read: ReadPayload,
    new_id: Callable[[], str],
    provision: Provisioner | None = None,
    renderer: Renderer | None = None,
) -> Preparation:
    """With a `provision` or a `renderer` this runs host code, so never in an actor."""
    node, erased = candidate.node, None
    try:
        session_id = None
        if provision is not None and candidate.needs_operator:
            session_id = provision(candidate)
            if session_id is None:
                return Preparation(candidate.ticket, available=False)
            session_id = check_id(session_id, "the session id from provision_operator")
        try:
            if renderer is None:
                prompt, stored = default_prompt(node, candidate.inputs, read, candidate.heads), None
            else:
                prompt = renderer(
                    instruction_of(node, read), handoffs_of(candidate.inputs, read, candidate.heads)
                )
                stored = encode_prompt(prompt)
        except Erased as error:  # No later wake-up could cure that.
            prompt, stored, erased = "", encode_prompt(""), failure_of(error)
        turn_id, run_id = fresh_ids(new_id)
    except BaseException as error:
        return Preparation(candidate.ticket, error=failure_of(error))
    return Preparation(
        candidate.ticket, True, None, session_id, turn_id, run_id, prompt, stored, erased
    )


def encode_prompt(prompt: object) -> bytes | None:
    if not isinstance(prompt, str):
        raise invalid("the prompt", prompt, "a string")
    return encode_value(prompt, "the prompt")


def fresh_ids(new_id: Callable[[], str]) -> tuple[str, str]:
    return check_id(new_id(), "the turn id from new_id"), check_id(
        new_id(), "the run id from new_id"
    )
