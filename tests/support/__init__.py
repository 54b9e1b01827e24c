"""Ways to wait and to expect that many tests share."""

from contextlib import contextmanager

import pytest

from graphfold.eventlog import GraphError

# Only a failing test waits this long.
PATIENCE = 60


def wait_for(graph, kind, work_id=None, after=0):
    """The graph's first committed event of that kind past a position."""
    with graph.subscribe(after=after) as events:
        while (event := events.get(PATIENCE)) is not None:
            if event.kind == kind and work_id in (None, event.work_id):
                return event
    raise AssertionError(f"the system closed before any {kind} event")


@contextmanager
def refused(reason, *named):
    """Expects a GraphError with that reason, whose message holds each of `named`."""
    with pytest.raises(GraphError) as caught:
        yield
    assert caught.value.reason == reason, str(caught.value)
    for text in named:
        assert text in str(caught.value)
