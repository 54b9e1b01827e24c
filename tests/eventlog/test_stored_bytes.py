"""Stored bytes are hashed, so they must not change with msgspec or with a default."""

from typing import Literal, get_args, get_origin

import msgspec
import pytest

from graphfold.eventlog.events import Event

# What release 1 stored for each event with its defaults, less the tag.
RELEASE_1 = {
    "work_added": "9fa177a16190c0c0c0c0ad616c6c5f636f6d706c65746564a473616665c2c0c0c090",
    "work_stopped": "94a177a172c0",
    "schedule_updated": "9801a175a16694a173a172a174a174c0c0a0",
    "item_added": "95a177a167a16ba172",
    "operator_provisioned": "95a177a16fa17390",
    "intent_claimed": "9ba177a169a16fa173a174a17201c4010190c0",
    "attempt_begun": "95a17701a161c0",
    "attempt_rearmed": "97a17701a66661696c6564c0cb0000000000000000c0",
    "runtime_event": "99a17701a165a7656d6974746564c0c000c0",
    "claim_cancelled": "93a177a172",
    "provision_deferred": "92a177",
    "dispatch_failed": "93a177c0",
    "limit_reached": "9201",
    "approval_requested": "92a177",
    "approved": "94a177c0a0",
    "rejected": "94a177c0a0",
    "replay_confirmed": "94a177c0a0",
    "retried": "94a177c0a0",
    "resolved": "94a177c0a0",
    "graph_paused": "93c0a0",
    "graph_woken": "93c0a0",
    "wake_claimed": "94a177a172a172",
    "wake_attempt_begun": "93a177a161",
    "wake_attempt_completed": "96a177a161b277616974696e675f7065726d697373696f6e00c0",
    "wake_exhausted": "93a177a172",
    "wake_superseded": "93a177a172",
}
KINDS = {kind.__struct_config__.tag: kind for kind in get_args(Event)}


def with_defaults(kind):
    def value(field):
        if get_origin(field.type) is Literal:
            return get_args(field.type)[0]
        plain = {str: field.name[0], int: 1, bytes: b"\1"}
        return plain[field.type] if field.type in plain else with_defaults(field.type)

    return kind(*[value(field) for field in msgspec.structs.fields(kind) if field.required])


@pytest.mark.parametrize("tag", RELEASE_1)
def test_an_event_of_format_1_is_stored_as_release_1_stored_it(tag):
    event = with_defaults(KINDS[tag])
    stored = msgspec.msgpack.encode(event)
    assert stored.replace(msgspec.msgpack.encode(tag), b"", 1).hex() == RELEASE_1[tag]


@pytest.mark.parametrize("tag", sorted(KINDS.keys() - RELEASE_1.keys()))
def test_a_later_event_stores_every_field(tag):
    fields = msgspec.structs.fields(KINDS[tag])
    event = KINDS[tag](*[None for field in fields if field.required])
    assert len(msgspec.msgpack.decode(msgspec.msgpack.encode(event))) == 1 + len(fields)
