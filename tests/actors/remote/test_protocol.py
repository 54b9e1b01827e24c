import hashlib
from typing import get_args

import msgspec
from msgspec import inspect

from graphfold.actors import DriveResult, Permission, Stop, Work
from graphfold.actors.protocol import wire as p
from graphfold.actors.protocol.commands import HostCommand, Redo, SetBudget, Update
from graphfold.actors.protocol.work import encode_update
from graphfold.eventlog.storage.pruning import PruneOutcome
from graphfold.projections import GraphSummary

SHAPES = {1: "bfb1d0c0aafd26b3", 2: "b458da14f755b4ef"}


def shape_of(kind):
    """What decides whether two releases read a message alike."""
    if isinstance(kind, inspect.StructType):
        fields = [(field.encode_name, shape_of(field.type)) for field in kind.fields]
        return kind.tag, kind.array_like, fields
    if isinstance(kind, inspect.UnionType):
        return sorted(map(repr, map(shape_of, kind.types)))
    if isinstance(kind, inspect.LiteralType):
        return sorted(kind.values)
    if isinstance(kind, inspect.TupleType):
        return list(map(shape_of, kind.item_types))
    names = ("item_type", "key_type", "value_type")
    return type(kind).__name__, [shape_of(getattr(kind, n)) for n in names if hasattr(kind, n)]


def test_a_change_to_any_message_needs_a_new_protocol_number():
    results = [p.result_type(command) for command in get_args(HostCommand)]
    kinds = [p.Hello, p.Numbered, p.Response, DriveResult, GraphSummary, PruneOutcome, *results]

    shape = msgspec.json.encode(list(map(shape_of, inspect.multi_type_info(kinds))))

    assert hashlib.sha256(shape).hexdigest()[:16] == SHAPES[p.PROTOCOL]


def test_a_message_never_outgrows_the_room_that_is_taken_for_it():
    work = [Work(f"é{n}", "a", "😀" * n, [n], after=["😀" * 99] * n) for n in range(0, 2000, 99)]
    stops = [Stop("😀" * 200, "é" * 4000)] * 50
    request = encode_update(work, stops, permission=Permission({"a"}), key="k", by="ann")
    for command in (
        Update(request),
        SetBudget({"usd": 0.1, "n": None}),
        Redo("a", args=b"1" * 70000),
    ):
        call = p.Numbered(2**40, p.Submit(["g"], command, True, p.new_receipt()))
        assert 0 <= p.check_size(call) - len(p.pack(call)) < 5000
