"""What is stored: the log, its errors, and the identity rules behind its ids."""

from .errors import GraphError
from .identity import canonical_json, compare_identity, identity_key, stable_hash
from .storage.reader import EventLog

__all__ = [
    "EventLog",
    "GraphError",
    "canonical_json",
    "compare_identity",
    "identity_key",
    "stable_hash",
]
