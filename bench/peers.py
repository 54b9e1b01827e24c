"""Which peers are installed, and how they are kept off the network."""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version

DISTRIBUTIONS = {
    "LangGraph": ("langgraph", "langgraph-checkpoint-sqlite"),
    "DBOS": ("dbos",),
    "eventsourcing": ("eventsourcing",),
}

# Tracing, and DBOS's link to its cloud, are switched on by variables with these prefixes.
_PEER_VARIABLES = ("LANGSMITH_", "LANGCHAIN_", "LANGGRAPH_", "DBOS_", "OTEL_")
_TELEMETRY_OFF = {"LANGSMITH_TRACING_V2": "false", "OTEL_SDK_DISABLED": "true"}


def installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def installed_peers() -> frozenset[str]:
    return frozenset(
        peer for peer, names in DISTRIBUTIONS.items() if all(map(installed_version, names))
    )


def without_telemetry(environment: Mapping[str, str]) -> dict[str, str]:
    kept = {key: text for key, text in environment.items() if not key.startswith(_PEER_VARIABLES)}
    return kept | _TELEMETRY_OFF
