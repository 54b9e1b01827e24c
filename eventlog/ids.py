"""The recipes for derived ids.

The hot ones hash a struct whose fields are already in identity order, which gives the bytes of
`canonical_json` for a fraction of its cost.
"""

from functools import lru_cache
from hashlib import sha256

import msgspec

from .identity import stable_hash

_encode = msgspec.json.Encoder().encode
# The store checks each id that the coordinator derived a moment earlier.
_recent = lru_cache(maxsize=128)


class _Recipe(msgspec.Struct, rename="camel", gc=False):
    pass


class _OfWork(_Recipe):
    graph_id: str
    kind: str
    schema_version: int
    work_id: str


class _Edge(_Recipe):
    from_operator_id: str
    graph_id: str
    kind: str
    schema_version: int
    to_operator_id: str
    work_id: str


class _Record(_Recipe):
    graph_id: str
    operator_id: str
    run_id: str
    runtime_event_id: str
    session_id: str


class _Route(_Recipe):
    edge_id: str
    from_operator_id: str
    graph_id: str
    schema_version: int
    source_record_id: str
    to_operator_id: str


class _Update(_Recipe):
    graph_id: str
    schema_version: int
    source: tuple[str, ...]


class _UpdateContent(_Recipe):
    content: str
    graph_id: str
    schema_version: int


class _Intent(_Recipe):
    generation: int | msgspec.UnsetType
    graph_id: str
    schema_version: int
    work_id: str


@_recent
def operator_id(graph_id: str, work_id: str) -> str:
    recipe = _OfWork(graph_id, "dynamic_operator", 1, work_id)
    return "graph_operator_" + sha256(_encode(recipe)).hexdigest()[:32]


def provision_id(graph_id: str, work_id: str) -> str:
    recipe = _OfWork(graph_id, "provision", 1, work_id)
    return "graph_provision_" + sha256(_encode(recipe)).hexdigest()[:32]


SESSION_PREFIX = "graph_session_"


@_recent
def session_id(graph_id: str, work_id: str) -> str:
    recipe = _OfWork(graph_id, "operator_session", 1, work_id)
    return SESSION_PREFIX + sha256(_encode(recipe)).hexdigest()[:32]


@_recent
def edge_id(graph_id: str, work_id: str, from_operator_id: str, to_operator_id: str) -> str:
    recipe = _Edge(from_operator_id, graph_id, "dynamic_edge", 1, to_operator_id, work_id)
    return "graph_edge_" + sha256(_encode(recipe)).hexdigest()[:32]


@_recent
def record_id(
    graph_id: str, operator_id: str, session_id: str, run_id: str, runtime_event_id: str
) -> str:
    recipe = _Record(graph_id, operator_id, run_id, runtime_event_id, session_id)
    return "graph_record_" + sha256(_encode(recipe)).hexdigest()[:32]


def route_id(
    graph_id: str, edge_id: str, from_operator_id: str, to_operator_id: str, source_record_id: str
) -> str:
    recipe = _Route(edge_id, from_operator_id, graph_id, 1, source_record_id, to_operator_id)
    return "graph_route_" + sha256(_encode(recipe)).hexdigest()[:32]


@_recent
def intent_id(graph_id: str, work_id: str, generation: int = 0) -> str:
    recipe = _Intent(generation or msgspec.UNSET, graph_id, 1, work_id)
    return "graph_intent_" + sha256(_encode(recipe)).hexdigest()[:32]


def update_id(graph_id: str, source: tuple[str, ...]) -> str:
    return "graph_update_" + sha256(_encode(_Update(graph_id, 1, source))).hexdigest()[:32]


def update_fingerprint(graph_id: str, content: bytes) -> str:
    return "sha256:" + sha256(_encode(_UpdateContent(content.hex(), graph_id, 1))).hexdigest()


def claim_id(graph_id: str, intent_id: str) -> str:
    return derived_id("claim", graphId=graph_id, intentId=intent_id)


def fingerprint(**fields: object) -> str:
    return stable_hash({"schemaVersion": 1, **fields})


def derived_id(name: str, **fields: object) -> str:
    return f"graph_{name}_" + fingerprint(**fields).removeprefix("sha256:")[:32]
