"""What a seed decides before its first step: settings, kinds of work, and which faults occur."""

from dataclasses import dataclass

from graphfold.actors import Limit

AGENTS = ("fast", "scarce", "paced")
# Nobody adds work to a graph of this size, though `each` may.
MAX_WORK = 14

# Each seed leaves most of these out, so that the rest meet each other often.
_CHANCES = {
    # Of a work item.
    "each": 0.3,
    "follow_up": 0.35,
    "replaces": 0.3,
    "input_ids": 0.2,
    "all_settled": 0.5,
    "retry": 0.6,
    "timeout": 0.4,
    "approval": 0.3,
    "confirm": 0.5,
    "flatten": 0.5,
    "not_before": 0.25,
    "priority": 0.5,
    # Of an agent's script.
    "step": 0.45,
    "confirm_step": 0.5,
    "step_retry": 0.5,
    "report": 0.35,
    "question": 0.25,
    "sleep": 0.25,
    "spend": 0.6,
    "call": 0.2,
    # Of a run.
    "code_edited": 0.3,
    "wrong_answer": 0.3,
    "step_fails": 0.3,
    "skips": 0.3,
    "fails": 0.35,
    "is_slow": 0.5,
    "slow_dispatch": 0.4,
    "ignores_stop": 0.5,
    "waits_for_graph": 0.2,
    "worker_lost": 0.06,
    "launch_fails": 0.1,
    "cannot_tell": 0.4,
    "no_operator": 0.15,
    "render_fails": 0.1,
    "turn_fails": 0.45,
    # Of a commit, a restart or a step.
    "commit_fails": 0.12,
    "crash_at_commit": 0.08,
    "agent_gone": 0.3,
    "forgets_recover": 0.5,
    "time_passes": 0.08,
}
_ACTIONS = ("add", "stop", "finish", "repeat", "pause", "decide", "wait", "give_up")
_NEW_ACTIONS = ("send", "budget", "redo", "redo", "replace_source")
_SHAPES = ("flatten", "all_settled", "call", "skips", "fails", "replaces", "step")
# What work that release 1 added cannot have, and what the model knows only for later work.
_NOT_IN_FORMAT_1 = ("flatten", "not_before", "priority", "call", "skips")
_FAULTS = ("crash", "close", "evict", "step_clock", "no_room")


@dataclass
class Scenario:
    graph_ids: list[str]
    steps: int
    # Work is added as release 1 did it, since its stored events must keep their meaning.
    adds_format_1: bool
    max_concurrency: int
    limits: dict[str, Limit]
    max_new_activations: int | None
    has_supervisor: bool
    max_supervisor_turns: int
    stop_grace: float
    # "local": runs die with the host, and the coordinator calls the executor itself.
    # "dying" and "surviving" are a host's own executors, called on other threads.
    executor: str
    has_renderer: bool
    chances: dict[str, float]
    actions: list[str]
    faults: list[str]
    action_rate: float
    fault_rate: float
    # How often each is picked when it has something to do.
    store_speed: int
    coordinator_speed: int


def choose_scenario(rng):
    limits = {}
    if rng.random() < 0.4:
        limits["scarce"] = Limit("scarce", concurrency=rng.choice((1, 1, 2)))
    if rng.random() < 0.25:
        limits["paced"] = Limit(
            "paced", concurrency=rng.choice((None, 1)), per_minute=rng.choice((120, 15))
        )
    adds_format_1 = rng.random() < 0.15
    chances = {name: rate * (rng.random() < 0.5) for name, rate in _CHANCES.items()}
    actions = ["add", *(name for name in _ACTIONS + _NEW_ACTIONS if rng.random() < 0.6)]
    if rng.random() < 0.35:
        # Graphs that get far and are then changed, which too many faults would not let happen.
        chances = {
            name: rate * (name in _SHAPES or rng.random() < 0.4) for name, rate in chances.items()
        }
        chances["each"] = 0.45
        actions = [
            "add",
            "add",
            "redo",
            "redo",
            "replace_source",
            *rng.sample(("stop", "redo", "wait", "pause"), 2),
        ]
        actions += ["decide", "send"]
    if adds_format_1:
        chances |= dict.fromkeys(_NOT_IN_FORMAT_1, 0.0)
        actions = [name for name in actions if name != "redo"]
    return Scenario(
        graph_ids=["g1", "g2", "g3"][: rng.choice((1, 1, 1, 2, 2, 3))],
        steps=rng.choice((40, 90, 180, 300)),
        adds_format_1=adds_format_1,
        max_concurrency=rng.choice((1, 2, 3, 32)),
        limits=limits,
        max_new_activations=rng.choice((None,) * 9 + (0, 1, 2, 4)),
        has_supervisor=rng.random() < 0.3,
        max_supervisor_turns=rng.choice((2, 100, 100)),
        stop_grace=rng.choice((0.0, 2.0, 2.0)),
        executor=rng.choice(("local", "local", "dying", "surviving", "surviving")),
        has_renderer=rng.random() < 0.2,
        chances=chances,
        actions=actions,
        faults=[name for name in _FAULTS if rng.random() < 0.5],
        action_rate=rng.choice((0.05, 0.12, 0.25)),
        fault_rate=rng.choice((0.02, 0.06)),
        store_speed=rng.choice((1, 3)),
        coordinator_speed=rng.choice((1, 3)),
    )
