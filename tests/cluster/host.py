"""A host for the tests to kill: python host.py ADDRESS LOG BOARD GRAPH [MOMENT]."""

import os
import signal
import sys

from cluster.board import Board
from cluster.loopback import require_isolation

from graphfold.actors import RayExecutor, System, Work

STREAM_LENGTH = 5000
RESOURCES = {"here": {"resources": {"head": 1}}, "there": {"resources": {"second": 1}}}


def work(work_id, agent="here", held=False, after=()):
    """Held work waits for the mark "let <id> go". None of it may be replayed unasked."""
    return Work(work_id, agent=agent, args=held, after=after, replay="confirm")


GRAPHS = {
    "one": [work("a")],
    "held": [work("a", held=True)],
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

    return {"here": step, "there": step, "stream": stream}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class DyingExecutor(RayExecutor):
    moment = None

    def run_claimed_intent(self, activation):
        complete, emit = activation.complete, activation.emit
        if self.moment == "before the dispatch":
            die()
        elif self.moment == "in mid-stream":
            activation.emit = lambda n, *a, **k: die() if n == 1000 else emit(n, *a, **k)
        elif self.moment == "before the commit":
            activation.complete = lambda output, on_durable: die()
        elif self.moment == "before the release":
            activation.complete = lambda output, on_durable: complete(output, on_durable=die)
        super().run_claimed_intent(activation)


def main(address, log, board, graph_name, moment=None):
    require_isolation()
    executor = DyingExecutor(agents_for(Board(board)), address, resources=RESOURCES)
    executor.moment = moment
    with System(log, executor=executor) as system:
        graph = system.graph("g")
        graph.schedule_update(add_work=GRAPHS[graph_name])
        graph.reconcile_and_wait()
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
