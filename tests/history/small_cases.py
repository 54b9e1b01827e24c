"""What the small cases share."""

import asyncio

from support import PATIENCE
from support.hosting import drive

from graphfold.actors import Retry

AT_ONCE = Retry(4, delay=0)


def go_on(graph):
    graph.send("w", "go")
    assert drive(graph).status == "reconciled"


async def forever():
    await asyncio.sleep(PATIENCE)
