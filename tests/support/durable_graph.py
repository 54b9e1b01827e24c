"""A graph with steps, questions, children, skips, spending and a redo, for the audit's tests."""

from contextlib import suppress

from graphfold.actors import Skip, StepFailed, System, Work

from . import wait_for


def support(run):
    def ask_model():
        run.spend(usd=0.25, tokens=900)
        return {"refund": 80}

    run.step("model-0", ask_model)
    with suppress(StepFailed):
        run.step("lookup", lambda: {}["customer"])
    amount = run.wait("approve-0", ask={"refund": 80}, timeout=86_400)
    return run.step("refund-0", lambda: f"refunded {amount}", replay="confirm")


def crawl(run):
    pages = [Work(name, "echo", name) for name in ("home", "about")]
    return sorted(run.call("pages", pages).values())


def skip(run):
    raise Skip("nothing to translate")


AGENTS = {
    "support": support,
    "crawl": crawl,
    "skip": skip,
    "echo": lambda run: f"did {run.instruction}",
    "quote": lambda run: list(run.inputs.values()),
    "nap": lambda run: run.sleep("nap", 86_400),
}


def run_durable_graph(path):
    """It ends with `open` asking, `later` not yet due and `napper` asleep."""
    with System(path, agents=AGENTS) as system:
        graph = system.graph("g")
        graph.set_budget(usd=5, by="finance")
        graph.schedule_update(
            [
                Work("ticket", "support"),
                Work("open", "support"),
                Work("site", "crawl"),
                Work("translate", "skip"),
                Work("proofread", "echo", after=["translate"]),
                Work("draft", "echo", "first words"),
                Work("digest", "quote", after=["draft"]),
            ]
        )
        graph.reconcile_and_wait()
        graph.send("ticket", "approve-0", 50, by="reviewer", reason="half is fair")
        graph.redo("draft", instruction="better words", timeout=30, by="editor", reason="typo")
        graph.reconcile_and_wait()
        later = Work("later", "echo", not_before=4_102_444_800, priority=3)
        graph.schedule_update([later, Work("napper", "nap")])
        wait_for(graph, "attempt_suspended", "napper")
