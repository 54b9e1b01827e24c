"""The host's log handlers, however slow or broken, never hold up a graph."""

import logging
import threading

import pytest
from support import PATIENCE
from support.hosting import drive

from graphfold.actors import Work
from graphfold.actors.runtime.logs import MAX_WAITING_RECORDS, logger


class HeldHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.may_go = threading.Event()
        self.lines = []

    def emit(self, record):
        assert self.may_go.wait(PATIENCE)
        self.lines.append(record.getMessage())
        if record.msg == "break":
            raise SystemExit


@pytest.fixture
def handler():
    logger.flush()
    handler, hosts = HeldHandler(), logging.getLogger("graphfold")
    hosts.addHandler(handler)
    hosts.propagate = False
    yield handler
    handler.may_go.set()
    logger.flush()
    hosts.propagate = True
    hosts.removeHandler(handler)


def test_graphs_go_on_while_a_handler_is_stuck_and_a_close_hands_it_everything(
    open_system, handler
):
    system = open_system({"bad": lambda run: 1 / 0})
    for graph_id in "abc":
        assert drive(system.graph(graph_id), Work("w", "bad")).status == "failed"
    assert handler.lines == []
    handler.may_go.set()
    system.close()
    assert [line.split(",")[0] for line in handler.lines] == [f"graph {g!r}" for g in "abc"]


def test_the_backlog_is_bounded_and_what_was_dropped_is_counted(handler):
    logger.warning("break")
    for number in range(MAX_WAITING_RECORDS + 6):
        logger.warning("%d", number)
    handler.may_go.set()
    logger.flush()
    assert handler.lines[1:-1] == [str(number) for number in range(MAX_WAITING_RECORDS - 1)]
    assert handler.lines[-1].startswith("7 log records were dropped")
