"""A default such as a fresh id must not give each attempt another value."""

from dataclasses import dataclass, field
from uuid import UUID, uuid4

import pydantic
import pytest
from support import PATIENCE, refused

from graphfold.actors import agent, connect


@dataclass
class Order:
    text: str
    id: UUID = field(default_factory=uuid4)
    tags: list[str] = field(default_factory=list)


class Model(pydantic.BaseModel):
    text: str
    id: UUID = pydantic.Field(default_factory=uuid4)


@pytest.mark.parametrize("kind", [Order, Model])
def test_a_message_without_that_field_is_set_aside(open_system, kind):
    @agent
    def shop(run):
        return [run.receive(type=kind).text for _ in range(2)]

    handle = open_system([shop]).start(shop)
    for message in ({"text": "a"}, {"text": "b", "id": uuid4()}, kind(text="c")):
        handle.post(message)
    assert handle.result(PATIENCE) == ["b", "c"]


def test_an_argument_without_that_field_fails_before_any_step(open_system, log_path):
    @agent
    def shop(run, order: Order):
        return order.text

    with connect(log_path) as client:
        client.start("shop", {"text": "a"}, id="a")
    system = open_system([shop])
    with refused("work_failed", "differ in each attempt", "id"):
        system.handle("a").result(PATIENCE)
    assert system.start(shop, {"text": "b"}).result(PATIENCE) == "b"
