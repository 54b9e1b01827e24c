"""A graph with timed steps, redos, calls and a rejection, for the report's tests."""

import time

from graphfold.actors import Retry, System, Work


def book(run):
    tries = []

    def reserve():
        tries.append(time.sleep(0.02))  # So that its bar has room for a name.
        if len(tries) == 1:
            raise OSError("busy")
        run.spend(usd=0.00003)

    run.step("reserve", reserve, retry=Retry(2, delay=0))
    run.step("invoice", lambda: time.sleep(0.02) or run.args)
    return run.wait("sign-off", ask="Is Zanzibar right?")


def plan(run):
    return sorted(run.call("legs", [Work(name, "echo") for name in run.args]))


AGENTS = {
    "book": book,
    "plan": plan,
    "loop": lambda run: [run.step(f"turn-{n}", int) for n in range(70)] and None,
    "echo": lambda run: run.instruction,
    "risk": lambda run: run.call("bet", [Work("lose", "lose")]),
    "lose": lambda run: 1 / 0,
}


def run_steps_graph(path):
    with System(path, agents=AGENTS) as system:
        graph = system.graph("g")
        graph.schedule_update(
            [
                Work("trip", "book", "Book the trip.", args={"nights": 2}),
                Work("route", "plan", args=["out", "back"]),
                Work("chat", "loop"),
                Work("gamble", "risk"),
                Work("upgrade", "echo", approval=True),
            ]
        )
        graph.reconcile_and_wait()
        graph.send("trip", "sign-off", True, by="ann")
        graph.reject("upgrade", by="finance", reason="too dear")
        graph.reconcile_and_wait()
        graph.redo("trip", args={"nights": 3}, from_step="invoice", by="bob")
        graph.redo("route", args=["out"], by="bob")
        graph.reconcile_and_wait()
