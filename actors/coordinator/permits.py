"""The limits of steps. Each call needs a permit, and an attempt that waits for one has no slot."""

from ...eventlog.errors import GraphError
from ...projections.state.cancelling import is_pending
from ...projections.state.checks.claims import run_ended
from ..protocol.commands import Barrier
from ..protocol.limits import shares_of
from ..protocol.run_messages import AskPermit
from .slots import SLOT
from .state import ActiveAttempt, Context, Drive, Permit

# No permit is given for this long, while the runs of an earlier host say which they hold.
ADOPTION_SECONDS = 1.0


def permit_for(active: ActiveAttempt, request: AskPermit, receipt: object) -> Permit | GraphError:
    if active.stage == "ended" or (active.stop_cause and not request.is_held):
        return run_ended(active.node.work_id)
    try:
        shares = shares_of(request.limits, active.drive.state.labels)
    except GraphError as error:
        return error
    permit = Permit(active, request, shares, receipt)
    if not (active.shares or request.within):
        return permit
    around = [each for each in active.permits.values() if each.request.name in request.within]
    held = {share.key for each in (active, *around) for share in each.shares}
    for limit, share in zip(request.limits, shares, strict=True):
        if share.concurrency and share.key in held:
            return GraphError(
                "invalid_argument",
                f"step {request.name!r} has the limit {limit.name!r}, as has the agent or a step "
                "around it, and so could wait for itself. Put that limit on only one of them.",
            )
    return permit


def hold(context: Context, permit: Permit) -> None:
    context.slots.take(permit.shares, slots=0)
    if not permit.request.is_held:
        context.slots.count_start(permit.shares, context.steady)
    permit.active.permits[permit.request.number] = permit


def grant(context: Context, permit: Permit) -> None:
    context.stop_awaiting(permit)
    hold(context, permit)
    reply(context, permit)


def reply(context: Context, permit: Permit, is_granted: bool = True) -> None:
    active, receipt, permit.receipt = permit.active, permit.receipt, None
    if permit.request.is_remote and active.drive.open_proposals:  # It takes a reply as a receipt.
        context.propose(active.drive, Barrier(), lambda _: context.answer(receipt, is_granted))
    else:
        context.answer(receipt, is_granted)


def hold_again(context: Context, permit: Permit) -> None:
    """Its reply comes when it is returned, so a host that takes over is asked too."""
    if (known := permit.active.permits.get(permit.request.number)) is None:
        hold(context, permit)
    else:
        known.receipt = permit.receipt


def await_adoption(context: Context, drive: Drive) -> None:
    def end() -> None:
        context.adoptions -= 1
        context.slots.freed[SLOT] = None

    context.adoptions += 1
    context.after(ADOPTION_SECONDS, drive, end)


def end_unwanted_waits(context: Context, drive: Drive) -> None:
    for active in drive.attempts.values():
        is_cancelled = active.asks and is_pending(drive.state.journals.get(active.node.work_id))
        for permit in list(active.asks.values()) if active.stop_cause or is_cancelled else ():
            if active.stop_cause:
                context.drop_permit(permit)
            elif permit.request.may_cancel:
                context.stop_awaiting(permit)
                reply(context, permit, False)
