"""Our ids and orders against values computed by Apache Maka. See vectors/README.md."""

import json
import os
from functools import cmp_to_key
from pathlib import Path

import msgspec
import pytest

from graphfold.eventlog import (
    GraphError,
    canonical_json,
    compare_identity,
    identity_key,
    ids,
    stable_hash,
)
from graphfold.projections import (
    AllSettledPolicy,
    Edge,
    MapPolicy,
    Operator,
    OperatorEvent,
    SettledInput,
    build_readiness_snapshot,
    build_trace_snapshot,
    read_committed_projection,
    validate_trace_topology,
)
from graphfold.projections.content.handoff import truncate_utf8

VECTORS = Path(os.environ.get("GRAPHFOLD_VECTORS") or Path(__file__).parents[1] / "vectors")


def cases(name):
    lines = (VECTORS / f"{name}.jsonl").read_bytes().split(b"\n")
    found = [json.loads(line) for line in lines if line.strip()]
    assert found
    return pytest.mark.parametrize("case", found, ids=range(1, len(found) + 1))


@cases("hash")
def test_stable_hash(case):
    assert canonical_json(case["value"]) == case["canonical"]
    assert stable_hash(case["value"]) == case["hash"]


@cases("order")
def test_identity_order(case):
    assert sorted(case["values"], key=identity_key) == case["sorted"]
    assert sorted(case["values"], key=cmp_to_key(compare_identity)) == case["sorted"]


@cases("truncate")
def test_handoff_cut(case):
    assert truncate_utf8(case["text"], case["max_bytes"]) == case["result"]


@cases("ids")
def test_derived_ids(case):
    graph_id, work_id = case["graph_id"], case["work_id"]
    operator_id = ids.operator_id(graph_id, work_id)
    intent_id = ids.intent_id(graph_id, work_id)
    derived = {
        "operator_id": operator_id,
        "provision_id": ids.provision_id(graph_id, work_id),
        "session_id": ids.session_id(graph_id, work_id),
        "edge_id": ids.edge_id(graph_id, work_id, case["from_operator_id"], operator_id),
        "intent_id": intent_id,
        "claim_id": ids.claim_id(graph_id, intent_id),
    }
    assert derived == {name: case[name] for name in derived}


@cases("topology")
def test_topology(case):
    edges = [Edge(**edge) for edge in case["edges"]]
    if "order" in case:
        assert validate_trace_topology(case["operator_ids"], edges) == case["order"]
    else:
        with pytest.raises(GraphError) as refusal:
            validate_trace_topology(case["operator_ids"], edges)
        assert refusal.value.reason == case["reason"]


@cases("streams")
def test_records_routes_and_policies(case):
    events = [OperatorEvent(**event) for event in case["events"]]
    projection = read_committed_projection(case["graph_id"], events)
    records = projection.records
    assert projection.omitted_partials == case["omitted_partials"]
    assert [record.record_id for record in records] == case["record_ids"]

    operators = [Operator(**operator) for operator in case["operators"]]
    edges = [Edge(**edge) for edge in case["edges"]]
    trace = build_trace_snapshot(case["graph_id"], operators, edges, records)
    assert [route.route_id for route in trace.routes] == case["route_ids"]

    if expected := case.get("map"):
        policy = MapPolicy(expected["readiness_id"], expected["operator_id"])
        (readiness,) = build_readiness_snapshot(trace, records, [policy])
        assert [intent.intent_id for intent in readiness.intents] == expected["intent_ids"]

    if expected := case.get("all_settled"):
        inputs = [SettledInput(**entry) for entry in expected["inputs"]]
        policy = AllSettledPolicy(expected["readiness_id"], expected["operator_id"], inputs)
        (readiness,) = build_readiness_snapshot(trace, records, [policy])
        triggers = [name for intent in readiness.intents for name in intent.trigger_record_ids]
        assert readiness.status == expected["status"]
        assert list(map(msgspec.structs.asdict, readiness.waiting_for)) == expected["waiting_for"]
        assert triggers == expected["trigger_record_ids"]


@cases("ids")
def test_an_updates_recipes_give_what_the_stable_hash_does(case):
    graph_id, source = case["graph_id"], ("host", 'a "b"\n\x7f', "é\u2028😀", case["work_id"])
    expected = ids.derived_id("update", graphId=graph_id, source=source)
    assert ids.update_id(graph_id, source) == expected
    expected = ids.fingerprint(graphId=graph_id, content="01ff")
    assert ids.update_fingerprint(graph_id, b"\x01\xff") == expected
