"""An agent loop that is killed twice, asks a person in between, and repeats no finished step.

The model is a script, so this needs no key or network. Each host is a real process.
"""

import argparse
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from graphfold.actors import System, Work, connect

TURNS = 8
REFUND_TURN = 4
GRAPH, TICKET = "tickets", "ticket-7"


def host(folder, dies_at):
    """Runs the ticket as far as it goes. The file `calls` stands in for the outside world."""

    def call(what, line):
        with open(folder / "calls", "a") as calls:
            print(what, file=calls)
        print(f"    {line}", flush=True)

    def ask_model(turn):
        call("model", f"model call {turn}")
        return {"refund": 40} if turn == REFUND_TURN else {}

    def refund(amount):
        call("refund", f"refund of {amount}")

    def support(run):
        for turn in range(1, TURNS + 1):
            if turn == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if reply := run.step(f"model-{turn}", ask_model, turn):
                amount = run.wait(f"approve-{turn}", ask=reply)
                run.step(f"refund-{turn}", refund, amount, replay="confirm")
        return "ticket closed"

    with System(folder / "log", {"support": support}) as system:
        graph = system.graph(GRAPH)
        graph.schedule_update([Work(TICKET, "support", "My teapot arrived broken.")])
        graph.reconcile_and_wait()


def run_host(folder, title, dies_at=None):
    print(title, flush=True)
    process = multiprocessing.get_context("spawn").Process(target=host, args=(folder, dies_at))
    process.start()
    process.join()
    if process.exitcode == -signal.SIGKILL:
        print("    killed with SIGKILL")
    elif process.exitcode:
        sys.exit(f"the host failed with status {process.exitcode}")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    folder = Path(tempfile.mkdtemp(prefix="graphfold-demo-"))
    run_host(folder, f"A host starts a loop of {TURNS} model calls.", dies_at=3)
    run_host(folder, "A second host goes on, until the model wants a refund.")
    with connect(folder / "log") as client:
        graph = client.graph(GRAPH)
        (question,) = graph.questions()
        print(f"With no host running, a person is asked about {question.ask}, and allows 25.")
        graph.send(question.work_id, question.name, 25, by="reviewer")
    run_host(folder, "A third host goes on.", dies_at=7)
    run_host(folder, "A fourth host finishes.")

    calls = Counter((folder / "calls").read_text().split())
    with connect(folder / "log") as client:
        output = client.graph(GRAPH).output(TICKET)
    print(f"\nResult: {output}, after {calls['model']} model calls and {calls['refund']} refund.")
    print("See what the log says of it:")
    command, log = [sys.executable, "-m", "graphfold.cli"], str(folder / "log")
    print("   ", shlex.join([*command, "why", log, "--graph", GRAPH, TICKET]))
    page = str(folder / "report.html")
    print("   ", shlex.join([*command, "report", log, "--graph", GRAPH, "-o", page]))


if __name__ == "__main__":
    main()
