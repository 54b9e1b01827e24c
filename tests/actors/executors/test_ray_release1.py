"""What a release 1 owner sends and expects. The fixtures were made by release 1 itself."""

import operator
import pickle
import sys
from pathlib import Path

import msgspec

from graphfold.actors.executors.ray import messages as m
from graphfold.actors.executors.ray.release1 import Release1Protocol, install_old_modules
from graphfold.actors.protocol.run_messages import Interrupted
from graphfold.projections.content.reports import TERMINAL_EVENT_ID, encode_report

FIXTURES = Path(__file__).parents[2] / "fixtures"
KEY = m.AttemptKey("g", "a", "r", 1)


def test_its_reports_are_read_as_todays_requests():
    protocol = Release1Protocol()
    page = protocol.decode(pickle.loads((FIXTURES / "ray_release1_page.pickle").read_bytes()))
    failed = encode_report(TERMINAL_EVENT_ID, "failed", "busy")
    assert [(key, m.unpack(packed)) for key, _, packed in page] == [
        (KEY, encode_report("1.1", "emitted", [1], "k")),
        (KEY, msgspec.structs.replace(failed, retry_after=2.0)),
        (KEY, Interrupted()),
    ]


def test_orders_reach_it_as_its_own_classes():
    orders = [m.Follow(KEY), m.Stop(KEY, 1.0), m.Release(KEY), m.Retire(), m.Leave()]
    sent = pickle.dumps(Release1Protocol().encode(orders))
    assert b"executors.ray.messages" not in sent
    assert pickle.loads(sent) == pickle.loads(
        (FIXTURES / "ray_release1_orders.pickle").read_bytes()
    )


def test_every_name_that_its_pickled_class_needs_is_found():
    install_old_modules()
    for line in (FIXTURES / "ray_release1_names.txt").read_text().splitlines():
        module, name = line.split()
        assert operator.attrgetter(name)(sys.modules[module])
