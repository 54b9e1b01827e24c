"""Many graphs, each killed until it finishes. GRAPHFOLD_KILLS sets the number of kills."""

import itertools
import os
from collections import Counter

import pytest
from faults.killing import kill_until_finished

KILLS = int(os.environ.get("GRAPHFOLD_KILLS", "0"))
FIRST_SEED = int(os.environ.get("GRAPHFOLD_KILL_SEED", "100"))


@pytest.mark.skipif(not KILLS, reason="part of `make soak`")
@pytest.mark.timeout(120 + 10 * KILLS)
def test_the_promise_holds_through_every_kill(tmp_path):
    total = Counter()
    for seed in itertools.count(FIRST_SEED):
        tally = kill_until_finished(tmp_path / f"seed-{seed}", seed)
        total += tally + Counter(graphs=1)
        print(f"seed {seed}: {dict(tally)}")
        if total["kills"] >= KILLS:
            break
    print(f"in all: {dict(total)}")
    assert total["cut short"]
