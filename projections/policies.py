"""Readiness policies over a trace. Their intents are shown, never dispatched."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from ..eventlog import ids
from ..eventlog.errors import GraphError
from ..eventlog.identity import identity_key
from ..eventlog.limits import invalid
from .records import Record
from .routes import Route, Trace
from .topology import Edge


class MapPolicy(msgspec.Struct, frozen=True):
    """An intent for each route that the operator receives."""

    readiness_id: str
    operator_id: str


class SettledInput(msgspec.Struct, frozen=True, rename="camel"):
    """An activation, named by its run id."""

    operator_id: str
    activation_id: str


class AllSettledPolicy(msgspec.Struct, frozen=True):
    """One intent once the chosen activation of every parent operator has ended."""

    readiness_id: str
    operator_id: str
    inputs: Sequence[SettledInput]


Policy = MapPolicy | AllSettledPolicy


class PolicyWait(msgspec.Struct, frozen=True):
    kind: Literal["input_route", "activation_missing", "activation_running"]
    operator_id: str


class PolicyIntent(msgspec.Struct, frozen=True):
    intent_id: str
    trigger_route_ids: tuple[str, ...]
    trigger_record_ids: tuple[str, ...]


class PolicyReadiness(msgspec.Struct, frozen=True):
    readiness_id: str
    operator_id: str
    status: Literal["runnable", "waiting"]
    waiting_for: tuple[PolicyWait, ...]
    intents: tuple[PolicyIntent, ...]


def build_readiness_snapshot(
    trace: Trace,
    records: Iterable[Record],
    policies: Iterable[Policy],
    begun: Iterable[SettledInput] = (),
) -> tuple[PolicyReadiness, ...]:
    """Judge each policy, at most one per operator. `begun` adds runs that have no record yet."""
    judge = _Judge(trace, records, begun)
    results: dict[str, PolicyReadiness] = {}
    readiness_ids: set[str] = set()
    for policy in policies:
        if not isinstance(policy, MapPolicy | AllSettledPolicy):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise invalid("a policy", policy, "a MapPolicy or an AllSettledPolicy")
        if policy.operator_id in results or policy.readiness_id in readiness_ids:
            raise GraphError(
                "duplicate_policy",
                f"policy {policy.readiness_id!r} repeats an id or an operator. Keep one of them.",
            )
        readiness_ids.add(policy.readiness_id)
        results[policy.operator_id] = judge.judge(policy)
    return tuple(results.values())


class _Judge:
    def __init__(
        self, trace: Trace, records: Iterable[Record], begun: Iterable[SettledInput]
    ) -> None:
        self._graph_id = trace.graph_id
        self._sessions = {operator.operator_id: operator.session_id for operator in trace.operators}
        self._incoming: dict[str, list[Edge]] = {}
        for edge in sorted(trace.edges, key=lambda edge: identity_key(edge.from_operator_id)):
            self._incoming.setdefault(edge.to_operator_id, []).append(edge)
        self._received: dict[str, dict[str, Route]] = {}
        for route in trace.routes:
            self._received.setdefault(route.to_operator_id, {})[route.source_record_id] = route
        # Activation → its terminal record's id, or None while it runs.
        self._terminals: dict[SettledInput, str | None] = dict.fromkeys(begun)
        for record in records:
            activation = SettledInput(record.operator_id, record.run_id)
            if record.terminal is None:
                self._terminals.setdefault(activation)
            else:
                self._terminals[activation] = record.record_id

    def judge(self, policy: Policy) -> PolicyReadiness:
        if policy.operator_id not in self._sessions:
            raise GraphError(
                "unknown_operator",
                f"policy {policy.readiness_id!r} names {policy.operator_id!r}. "
                "Name an operator of the trace.",
            )
        parents = [edge.from_operator_id for edge in self._incoming.get(policy.operator_id, ())]
        received = self._received.get(policy.operator_id, {})
        if isinstance(policy, MapPolicy):
            described = {"kind": "map"}
            triggers = [[route] for route in received.values()]
            waits = [] if triggers else [PolicyWait("input_route", parent) for parent in parents]
        else:
            inputs = sorted(policy.inputs, key=lambda entry: identity_key(entry.operator_id))
            if not parents or [entry.operator_id for entry in inputs] != parents:
                raise GraphError(
                    "invalid_policy",
                    f"policy {policy.readiness_id!r} does not match its operator's parents. "
                    "Pick one activation of each.",
                )
            described = {"kind": "all_settled", "inputs": msgspec.to_builtins(inputs)}
            ends = [self._terminals.get(entry) for entry in inputs]
            waits = [self._wait(entry) for entry, end in zip(inputs, ends, strict=True) if not end]
            triggers = [] if waits else [[received[end] for end in ends if end]]
        intents = self._intents(policy, described, triggers)
        status = "runnable" if intents else "waiting"
        return PolicyReadiness(
            policy.readiness_id, policy.operator_id, status, tuple(waits), intents
        )

    def _wait(self, entry: SettledInput) -> PolicyWait:
        kind = "activation_running" if entry in self._terminals else "activation_missing"
        return PolicyWait(kind, entry.operator_id)

    def _intents(
        self, policy: Policy, described: Mapping[str, object], triggers: list[list[Route]]
    ) -> tuple[PolicyIntent, ...]:
        session_id = self._sessions[policy.operator_id]
        named = {"readinessId": policy.readiness_id, "operatorId": policy.operator_id}
        policy_fingerprint = ids.fingerprint(**named, **described)
        context = ids.fingerprint(
            graphId=self._graph_id,
            targetOperator={"operatorId": policy.operator_id, "sessionId": session_id},
            incomingEdges=[
                {
                    "edgeId": edge.edge_id,
                    "fromOperatorId": edge.from_operator_id,
                    "toOperatorId": edge.to_operator_id,
                }
                for edge in self._incoming.get(policy.operator_id, ())
            ],
            policyFingerprint=policy_fingerprint,
        )

        def intent(routes: list[Route]) -> PolicyIntent:
            route_ids = tuple(route.route_id for route in routes)
            record_ids = tuple(route.source_record_id for route in routes)
            intent_id = ids.derived_id(
                "intent",
                graphId=self._graph_id,
                readinessContextFingerprint=context,
                policyFingerprint=policy_fingerprint,
                targetSessionId=session_id,
                policyKind=described["kind"],
                triggerRouteIds=route_ids,
                triggerRecordIds=record_ids,
                **named,
            )
            return PolicyIntent(intent_id, route_ids, record_ids)

        return tuple(map(intent, triggers))
