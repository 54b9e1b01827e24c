"""What random agents are drawn with, and the tasks and threads that play them."""

import asyncio
import contextvars
import hashlib
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from graphfold.actors import Cancelled, StepFailed, Suspended

from .oracle import CLOSED

NEVER = 3600


class Declined(ConnectionError):
    """A failure that agents catch."""


class Blip(Exception):
    """A failure that no agent catches, and so forces a retry."""


@dataclass
class Node:
    """`id` is its place in the program, such as "2.0.1"."""

    kind: str
    children: list["Node"] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    id: str = ""

    def number(self, id):
        self.id = id
        for index, child in enumerate(self.children):
            child.number(f"{id}.{index}")
        return self

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def __str__(self):
        indent = "  " * self.id.count(".")
        own = f"{indent}{self.id} {self.kind} {self.options or ''}"
        return "\n".join([own, *map(str, self.children)])


class Site(NamedTuple):
    """Where a node is drawn. `forces` has the chance of a wait, and of a retry, after each leaf."""

    rng: Any
    is_async: bool
    forces: tuple[float, float]
    depth: int = 4
    is_in_step: bool = False
    # Whether all steps around it have `may_wait`.
    steps_may_wait: bool = True
    is_caught: bool = False
    # Under a timeout that may run out, where an await outside steps would be a choice.
    is_timed: bool = False
    # Under a timeout that is too long for a wait.
    is_limited: bool = False

    def draw(self, **changes):
        site = self._replace(depth=self.depth - 1, **changes)
        rows = [row for row in GRAMMAR.values() if row.weight and row.fits(site)]
        if site.depth <= 0 or site.is_timed or site.rng.random() < 0.35:
            rows = [row for row in rows if row.is_leaf]
        row = site.rng.choices(rows, [row.weight for row in rows])[0]
        node = row.draw(site)
        return site.with_new_attempt(node) if row.is_leaf else node

    def draw_some(self, most=3, **changes):
        return [self.draw(**changes) for _ in range(self.rng.randint(2, most))]

    def draw_branches(self, most=3, **changes):
        """Any of them may be slow to start, and one may be a step that the agent can do without."""
        nodes = self.draw_some(most, **changes)
        if self.rng.random() < 0.25:
            nodes[0] = Node("catch", [Node("step", options={"fails": 1})], {"then": "carry on"})
        return [
            Node("dawdle", [node], {"seconds": 0.03}) if self.rng.random() < 0.25 else node
            for node in nodes
        ]

    def with_new_attempt(self, leaf):
        by_wait, by_retry = self.forces
        if self.rng.random() < by_wait and may_wait(self):
            return Node("sequence", [leaf, Node("wait", options={"by": "person"})])
        if self.rng.random() < by_retry:
            return Node("sequence", [leaf, Node("step", options={"fails": 1, "with": "blip"})])
        return leaf

    def pick(self, **choices):
        """Leaves out the options that come out false."""
        return {key: value for key, row in choices.items() if (value := self.rng.choice(row))}


class Construct(NamedTuple):
    weight: float
    is_leaf: bool
    fits: Any
    draw: Any
    play: Any


GRAMMAR: dict[str, Construct] = {}


def construct(weight, draw=None, fits=lambda site: True, is_leaf=False):
    """`draw(site)` gives the node's children and options."""

    def add(play):
        def draw_node(site):
            return Node(play.__name__, *draw(site))

        GRAMMAR[play.__name__] = Construct(weight, is_leaf, fits, draw_node, play)
        return play

    return add


def in_async(site):
    return site.is_async


def in_plain(site):
    return not site.is_async


def may_wait(site):
    return site.steps_may_wait and not site.is_limited


@dataclass(frozen=True)
class Lane:
    """A task or a thread that plays nodes. `attempt` has the run, and takes the trace."""

    attempt: Any
    is_async: bool
    is_own: bool = True
    # The id of the step that the engine knows to be around it.
    within: str = ""

    async def play(self, node, path):
        await self.attempt.before(self, node)
        return await GRAMMAR[node.kind].play(self, node, path)

    def play_plainly(self, node, path):
        return complete(replace(self, is_async=False).play(node, path))

    def task(self, node, path, create=asyncio.create_task):
        return create(replace(self, is_own=False).play(node, path))

    def job(self, node, path, keeps_context):
        """A function for another thread."""
        if keeps_context:
            context, lane = contextvars.copy_context(), replace(self, is_own=False)
            return lambda: context.run(lane.play_plainly, node, path)
        return lambda: replace(self, is_own=False).play_plainly(node, path)

    async def do(self, method, *args, **options):
        run = self.attempt.run
        if self.is_async:
            return await getattr(run.aio, method)(*args, **options)
        return getattr(run, method)(*args, **options)

    async def pause(self, seconds):
        if self.is_async:
            await asyncio.sleep(seconds)
        else:
            time.sleep(seconds)

    def name_of(self, node):
        """Inner names are short, so those of different steps are often the same."""
        return node.id.removeprefix(f"{self.within}.") if self.within else node.id

    def ask(self, node, path, method, *args, **options):
        pending = partial(self.do, method, self.name_of(node), *args, **options)
        return self.take(node, path, pending, method != "step")

    async def take(self, node, path, pending, is_wait):
        record = self.attempt.record
        record("asked", node.id, self.is_own and (self.within or "agent"), path)
        try:
            value = await pending()
        except Cancelled:
            record("got_cancelled", node.id, "Cancelled", path)
            raise
        except StepFailed as error:
            assert error.failure.type != "GraphError", error
            record("got_failure", node.id, str(error), path)
            error._node, error._lane, error._path = node.id, self, {**path, node.id: str(error)}
            raise
        except TimeoutError:
            value = "unanswered"
        except asyncio.CancelledError:
            record("cancelled", node.id)
            raise
        except Suspended:
            record("suspended", node.id, is_wait)
            raise
        record("got", node.id, value, path)
        return {**path, node.id: value}

    def see(self, path, key, value, closed=()):
        self.attempt.record("saw", key, value)
        return {**path, key: value, **{f"{CLOSED}{node.id}": True for node in closed}}

    def handle(self, place, error, path):
        """The path on from failures that agents catch. Any other error is raised."""
        leaves = leaves_of(error)
        if not all(
            isinstance(each, StepFailed) and not isinstance(each, Blip | Cancelled)
            for each in leaves
        ):
            raise error
        for each in leaves:
            self.attempt.record("handled", each._node)
            path = {**path, **each._path}
        return self.see(path, f"caught {place}", sorted(each._node for each in leaves))


def complete(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("a plain agent awaited something")


def leaves_of(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves_of(each)]
    return [error]


def failures_in(error):
    return [each._node for each in leaves_of(error) if hasattr(each, "_node")]


def digest(path):
    return hashlib.sha256(repr(sorted(path.items())).encode()).hexdigest()[:8]


def joined(paths):
    return {key: value for path in paths for key, value in path.items()}
