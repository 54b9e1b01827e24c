"""When the supervisor is called, and what becomes of its turn."""

from functools import partial

from ...eventlog import ids
from ...eventlog.errors import GraphError
from ...eventlog.events import WakeAttemptBegun, WakeAttemptCompleted, WakeClaimed, WakeExhausted
from ...eventlog.payloads import digest
from ...projections.content.failures import Failure, encode_failure, failure_of
from ...projections.state.graph import GraphState
from ...projections.state.wakes import Wake
from ..protocol.commands import Append, DeliverTurn, OpenTurn
from ..protocol.messages import CallSupervisor, TurnEnded
from .state import Context, Drive

MAX_WAKE_ATTEMPTS = 3
FIRST_BACKOFF_SECONDS = 0.5

_CRASHED = Failure("Interrupted", "the host closed or died during the supervisor's turn")


def supervise(context: Context, drive: Drive, is_idle: bool) -> None:
    """Take the next step towards a turn, if one is due."""
    state = drive.state
    if (
        drive.turn is not None
        or drive.turn_backoff == "waiting"
        or not _is_supervised(context, drive)
    ):
        return
    wake = next(iter(state.wakes.open.values()), None)
    if wake is None:
        reason = wake_reason(state, is_idle)
        if reason is not None and state.wakes.turns < context.settings.max_supervisor_turns:
            graph_id = drive.graph_id
            wake_id = ids.derived_id("wake", graphId=graph_id, position=state.position)
            _open(context, drive, Wake(WakeClaimed(wake_id, graph_id, reason), {}), is_new=True)
    elif wake.status == "pending":
        _open(context, drive, wake)
    elif wake.status == "running":
        _fail(context, drive, wake.claimed.wake_id, wake.current_attempt or "", _CRASHED)
    elif wake.status == "retryable_failed":
        _retry(context, drive, wake)


def wake_reason(state: GraphState, is_idle: bool) -> str | None:
    if state.wakes.exhausted:
        return None
    if state.last_failure > state.wakes.covered:
        return "failed"
    return "idle" if is_idle and state.has_uncovered_facts else None


def awaits_turn(context: Context, drive: Drive) -> bool:
    """A turn that a pause or a finish has superseded holds nothing up."""
    if drive.state.paused or drive.state.closed:
        return False
    return drive.turn is not None or drive.turn_backoff == "waiting"


def is_out_of_turns(context: Context, drive: Drive) -> bool:
    state = drive.state
    return (
        _is_supervised(context, drive)
        and state.wakes.turns >= context.settings.max_supervisor_turns
        and wake_reason(state, is_idle=True) is not None
    )


def on_turn_ended(context: Context, drive: Drive, message: TurnEnded) -> None:
    if drive.turn is None:
        return
    wake_id, attempt_id = drive.turn
    if message.error is not None:
        _fail(context, drive, wake_id, attempt_id, message.error)
        return

    def on_reply(result: object) -> None:
        drive.turn = None
        # The graph changed under the turn, so that its updates no longer fit.
        if isinstance(result, GraphError):
            _fail(context, drive, wake_id, attempt_id, failure_of(result))

    delivered = WakeAttemptCompleted(wake_id, attempt_id, "delivered", message.covers)
    command = DeliverTurn(delivered, message.requests)
    context.propose(drive, command, on_reply)


def _is_supervised(context: Context, drive: Drive) -> bool:
    state = drive.state
    return context.settings.has_supervisor and not (state.paused or state.closed or context.closing)


def _open(context: Context, drive: Drive, wake: Wake, is_new: bool = False) -> None:
    claimed = wake.claimed
    attempt_id = ids.derived_id("attempt", wakeId=claimed.wake_id, number=len(wake.attempts) + 1)

    def on_reply(result: object) -> None:
        if isinstance(result, GraphError) or claimed.wake_id not in drive.state.wakes.open:
            drive.turn = None
        else:
            call = CallSupervisor(
                drive.graph_id, claimed.root_session_id, claimed.wake_id, attempt_id, claimed.reason
            )
            context.effects.append(call)

    drive.turn, drive.turn_backoff = (claimed.wake_id, attempt_id), None
    begun = WakeAttemptBegun(claimed.wake_id, attempt_id)
    command = OpenTurn(claimed if is_new else None, begun)
    context.propose(drive, command, on_reply)


def _fail(context: Context, drive: Drive, wake_id: str, attempt_id: str, error: Failure) -> None:
    payload = encode_failure(error)
    event = WakeAttemptCompleted(wake_id, attempt_id, "retryable_failed", 0, digest(payload))
    drive.turn = wake_id, attempt_id
    context.propose(drive, Append(event, payload), partial(_end_turn, drive))


def _retry(context: Context, drive: Drive, wake: Wake) -> None:
    tried = len(wake.attempts)
    if tried >= MAX_WAKE_ATTEMPTS:
        event = WakeExhausted(wake.claimed.wake_id, f"the supervisor failed {tried} times")
        drive.turn = event.wake_id, ""
        context.propose(drive, Append(event), partial(_end_turn, drive))
    elif drive.turn_backoff == "over":
        _open(context, drive, wake)
    else:

        def backoff_over() -> None:
            drive.turn_backoff = "over"

        drive.turn_backoff = "waiting"
        context.delay(FIRST_BACKOFF_SECONDS * 2 ** (tried - 1), drive, backoff_over)


def _end_turn(drive: Drive, _result: object) -> None:
    drive.turn = None
