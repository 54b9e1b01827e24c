"""GRAPHFOLD_REPLICA_HISTORIES=100000 is the full size."""

import os
from collections import Counter

import pytest
from replica_simulation import Violation, World

from graphfold.eventlog.replica import protocol

HISTORIES = int(os.environ.get("GRAPHFOLD_REPLICA_HISTORIES", 400))


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(protocol, "PART_BYTES", 300)


def simulate(histories):
    seen = Counter()
    for seed in range(histories):
        try:
            seen += World(seed).run()
        except Violation as violation:
            violation.add_note(f"seed {seed}")
            raise
    return seen


def test_no_history_loses_a_write_or_keeps_erased_text():
    seen = simulate(HISTORIES)
    print(dict(seen))
    faults = {"request lost", "reply lost", "lands late", "conflict", "killed"}
    outcomes = {"acknowledged", "snapshot", "erased", "audited", "log_fenced", "log_locked"}
    assert min(seen[name] for name in faults | outcomes) > HISTORIES / 20


def without_the_fence(monkeypatch):
    monkeypatch.setattr(protocol, "FENCE_BYTES", -1)  # So it is deleted like any other object.


def without_settling_a_failed_put(monkeypatch):
    monkeypatch.setattr(protocol.Tenure, "_settle", lambda self: None)


def without_listing_again_after_the_fence(monkeypatch):
    class AnyNumber:
        def __eq__(self, other):
            return True

    monkeypatch.setattr(protocol, "highest_number", lambda sizes: AnyNumber())


@pytest.mark.parametrize(
    "weaken",
    [without_the_fence, without_settling_a_failed_put, without_listing_again_after_the_fence],
)
def test_it_finds_the_fault_of_a_weaker_protocol(monkeypatch, weaken):
    weaken(monkeypatch)
    with pytest.raises(Violation) as caught:
        simulate(2_000)
    print(caught.value, caught.value.__notes__)
