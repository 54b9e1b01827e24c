"""A host for the tests to kill: python host.py ADDRESS LOG BOARD GRAPH [MOMENT]."""

import os
import signal
import sys

from cluster.board import Board
from cluster.loopback import require_isolation

from graphfold.actors import RayExecutor, System, Work
from graphfold.actors.run.channel import CoordinatorChannel

STREAM_LENGTH = 5000
RESOURCES = {"here": {"resources": {"head": 1}}, "there": {"resources": {"second": 1}}}


def work(work_id, agent="here", held=False, after=()):
    """Held work waits for the mark "let <id> go". None of it may be replayed unasked."""
    return Work(work_id, agent=agent, args=held, after=after, replay="confirm")


GRAPHS = {
    "one": [work("a")],
    "held": [work("a", held=True)],
    "steps": [work("a", "steps")],
    "stream": [work("a", "stream")],
    "diamond": [
        work("first"),
        work("ends meanwhile", "here", held=True, after=["first"]),
        work("goes on", "there", held=True, after=["first"]),
        work("last", "there", after=["ends meanwhile", "goes on"]),
    ],
}


def agents_for(board):
    def step(run):
        board.mark(f"{run.work_id} began")
        run.note("before")
        if run.args:
            board.wait(f"let {run.work_id} go", unless=run.cancelled)
        run.note("after")
        board.mark(f"{run.work_id} ended")
        return f"{run.work_id}({', '.join(run.inputs.values())})"

    def stream(run):
        board.mark("a began")
        for number in range(STREAM_LENGTH):
            run.emit(number, partial=True)

    def steps(run):
        def pay():
            board.mark("paid")
            run.spend(usd=2)
            return 5

        paid = run.step("pay", pay, replay="confirm")
        return [paid, run.wait("thanks")]

    return {"here": step, "there": step, "stream": stream, "steps": steps}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class DyingExecutor(RayExecutor):
    moment = None

    def run_claimed_intent(self, activation):
        if self.moment == "before the dispatch":
            die()
        super().run_claimed_intent(activation)


def die_at(moment):
    """Die as a run's request enters the system, or once it is durable."""
    send, ask = CoordinatorChannel.send, CoordinatorChannel.ask

    def dying_send(channel, request, on_durable=None):
        if moment == "in mid-stream" and request.payload == b"1000":
            die()
        if getattr(request, "facet", None) == "completed":
            if moment == "before the commit":
                die()
            on_durable = die if moment == "before the release" else on_durable
        send(channel, request, on_durable)

    def dying_ask(channel, request, hear):
        event = getattr(request, "event", request)
        here = f"{type(event).__name__} {getattr(event, 'name', '')}"
        if moment == f"before {here}":
            die()
        ask(channel, request, (lambda _: die()) if moment == f"after {here}" else hear)

    CoordinatorChannel.send, CoordinatorChannel.ask = dying_send, dying_ask


def main(address, log, board, graph_name, moment=None):
    require_isolation()
    executor = DyingExecutor(agents_for(Board(board)), address, resources=RESOURCES)
    executor.moment = moment
    die_at(moment)
    with System(log, executor=executor) as system:
        graph = system.graph("g")
        graph.schedule_update(add_work=GRAPHS[graph_name])
        graph.reconcile_and_wait()
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
