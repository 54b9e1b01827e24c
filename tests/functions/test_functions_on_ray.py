"""Typed agents and their handles, with the agents on a Ray cluster."""

from dataclasses import dataclass

import pytest
from cluster.loopback import shared_cluster
from support import PATIENCE

from graphfold.actors import Limit, RayExecutor, Retry, agent, step
from graphfold.projections import verify


@pytest.mark.ray
def test_a_conversation_runs_on_ray(open_system):
    @dataclass
    class Basket:
        items: set[str]

    @step(limit=Limit("prices", concurrency=1))
    def price(items: set[str]) -> bytes:
        return bytes([len(items)])

    @agent(retry=Retry(2, delay=0), limit=Limit("shop", concurrency=1, by="tenant"))
    def shop(run, basket: Basket) -> bytes:
        item = run.receive(type=str)
        return price(basket.items) if item == "pay" else run.again(Basket(basket.items | {item}))

    system = open_system(executor=RayExecutor([shop], shared_cluster().address))
    handle = system.start(shop, Basket(set()), labels={"tenant": "acme"})
    for item in ("tea", "milk", "tea", "pay"):
        handle.post(item)
    assert handle.result(PATIENCE) == b"\2"
    assert handle.fork("price#1").result(PATIENCE) == b"\2"
    verify(system.log)
