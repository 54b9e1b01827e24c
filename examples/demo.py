"""An agent loop that is killed twice, asks a person, meets a bad deploy, and repeats no step.

The model is a script, so this needs no key or network. Each host is a real process.
"""

import argparse
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

from graphfold.actors import Run, System, agent, connect, step

TURNS = 8
REFUND_TURN = 4
TICKET = "ticket-7"
COMMAND = [sys.executable, "-m", "graphfold.cli"]


def host(folder, dies_at, is_edited):
    """Runs the ticket as far as it goes. The file `calls` stands in for the outside world."""

    def call(what, line):
        with open(folder / "calls", "a") as calls:
            print(what, file=calls)
        print(f"    {line}", flush=True)

    @step
    def ask_model(turn: int) -> dict[str, int]:
        call("model", f"model call {turn}")
        return {"refund": 40} if turn == REFUND_TURN else {}

    @step(replay="confirm")
    def refund(amount: int) -> None:
        call("refund", f"refund of {amount}")

    @step
    def email(turn: int) -> None:
        call("email", f"email about turn {turn}")

    @agent
    def support(run: Run, complaint: str) -> str:
        for turn in range(1, TURNS + 1):
            if turn == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if is_edited:  # This would fire for each turn that is long past.
                email(turn)
            if reply := ask_model(turn):
                refund(run.wait(f"approve-{turn}", ask=reply, type=int))
        return "ticket closed"

    with System(folder / "log", [support]) as system:
        system.start(support, "My teapot arrived broken.", id=TICKET).graph.reconcile_and_wait()


def run_host(folder, title, dies_at=None, is_edited=False):
    print(title, flush=True)
    arguments = folder, dies_at, is_edited
    process = multiprocessing.get_context("spawn").Process(target=host, args=arguments)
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
        ticket = client.handle(TICKET)
        (question,) = ticket.questions()
        print(f"With no host running, a person is asked about {question.ask}, and allows 25.")
        ticket.send(question.name, 25, by="reviewer")
    run_host(folder, "A deploy adds a step to the loop, which sends an email.", is_edited=True)
    print("    The guard stops the run before any email. `graphfold inbox` says:")
    inbox = subprocess.check_output([*COMMAND, "inbox", folder / "log"], text=True)
    print(textwrap.indent(inbox.partition("\n\n")[0], "    | "))
    run_host(folder, "The deploy is rolled back, and the run goes on by itself.", dies_at=7)
    run_host(folder, "A last host finishes.")

    calls = Counter((folder / "calls").read_text().split())
    with connect(folder / "log") as client:
        output = client.handle(TICKET).result()
    counts = f"{calls['model']} model calls, {calls['refund']} refund and {calls['email']} emails"
    print(f"\nResult: {output}, after {counts}.")
    print("See what the log says of it:")
    log = str(folder / "log")
    print("   ", shlex.join([*COMMAND, "why", log, "--graph", TICKET, "support"]))
    page = str(folder / "report.html")
    print("   ", shlex.join([*COMMAND, "report", log, "--graph", TICKET, "-o", page]))


if __name__ == "__main__":
    main()
