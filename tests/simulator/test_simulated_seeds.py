import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import get_args

from simulator.seeds import run_seeds
from simulator.world import World

from graphfold.actors.coordinator.slots import Slots
from graphfold.eventlog import events as ev

FAULTS = (
    "crash before a commit",
    "crash after a commit",
    "crash between steps",
    "commit_fails",
    "no_room",
    "slow_dispatch",
    "close",
    "eviction",
    "clock_step",
    "worker_lost",
    "launch_fails",
    "turn_fails",
    "agent_gone",
    "waits_for_graph",
    "give_up",
    *(f"inspect_{answer}" for answer in ("running", "finished", "unknown", "cannot_tell")),
    *(
        f"status_{status}"
        for status in ("cancelled", "failed", "limit_reached", "waiting", "reconciled")
    ),
)
ENDS = (
    *(f"step returned: {outcome}" for outcome in ("done", "failed")),
    *(f"answer returned: {outcome}" for outcome in ("done", "timed_out")),
    *(f"call returned: {outcome}" for outcome in ("done", "failed")),
    "sleep returned: done",
    "early answer",
    "skips",
    "another try",
    "unknown outcome of a step",
)
NOT_SIMULATED = (ev.ContentAdded, ev.ContentErased, ev.GraphPruned, ev.GaveUp, ev.Patched)
NOT_SIMULATED += (ev.Copied, ev.StepHeld, ev.GraphPruned3, ev.CancelRequested, ev.CancelRaised)
NOT_SIMULATED += (*(kind for kind in get_args(ev.Event) if kind.__module__.endswith(".functions")),)
NO_LONGER_WRITTEN = (ev.StepBegun, ev.StepEnded, ev.WaitOpened)
# Agents with a history, whose code changes under it.
CHANGING = {
    **dict.fromkeys(("step", "question", "report", "retry", "step_retry"), 0.7),
    **dict.fromkeys(("code_edited", "step_fails", "confirm_step", "wrong_answer"), 0.4),
}


def simulate(*arguments, hash_seed="0"):
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTHONHASHSEED": hash_seed,
    }
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_every_rule_holds_under_every_event_fault_and_status():
    tally = Counter()
    failures = run_seeds(range(15), replays_every_commit=True, tally=tally)
    failures += run_seeds(range(15, 220), tally=tally)
    # These are too rare to leave to chance in so few seeds.
    for chances, fixed in (
        ({"turn_fails": 1.0}, {"has_supervisor": True}),
        (
            {"step": 1.0, "confirm_step": 1.0, "crash_at_commit": 0.1},
            {"actions": ["decide"], "executor": "local"},
        ),
        (CHANGING, {"actions": ["add", "decide", "redo", "send", "send"], "faults": []}),
    ):
        chances = defaultdict(float, chances)
        failures += run_seeds(range(8), tally=tally, steps=120, chances=chances, **fixed)
    assert not failures, "\n".join(map(str, failures))
    kinds = [kind for kind in get_args(ev.Event) if kind not in NOT_SIMULATED + NO_LONGER_WRITTEN]
    tags = [kind.__struct_config__.tag for kind in kinds]
    assert [name for name in (*tags, *FAULTS, *ENDS) if not tally[name]] == []


def test_a_seed_gives_the_same_steps_under_any_hash_seed():
    script = (
        "from simulator.trace import Trace\n"
        "from simulator.world import World\n"
        "for seed in range(10):\n"
        "    print(World(seed, trace=Trace(print)).run().log.head.hex())\n"
    )
    first, second = (simulate("-c", script, hash_seed=hash_seed) for hash_seed in "12")
    assert "attempt_begun" in first
    assert first.splitlines() == second.splitlines()


def test_replaying_every_commit_does_not_change_the_run():
    for seed in range(5):
        assert World(seed).run().log.head == World(seed, replays_every_commit=True).run().log.head


def test_a_broken_rule_is_reported_with_its_seed(monkeypatch):
    monkeypatch.setattr(Slots, "admits", lambda slots, agent, now, borrows=False: True)
    failures = run_seeds(range(25))
    assert {failure.rule for failure in failures} == {"agent_concurrency", "agent_rate"}
    assert f"-m simulator --trace {failures[0].seed}" in str(failures[0])
    assert run_seeds([failures[0].seed]) == failures[:1]


def test_the_command_runs_seeds_and_traces_one():
    assert simulate("-m", "simulator", "--seeds", "5", "--jobs", "1").startswith(
        "5 seeds, 0 failed"
    )
    assert simulate("-m", "simulator", "--trace", "3").endswith("seed 3 passed\n")
