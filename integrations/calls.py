"""An agent library's model calls, tool calls and approvals, as the steps and waits of a run.

A library replays its loop from the top, and its parallel calls may then start in another order.
So a name is made from what the call is, and counts only calls that cannot be told apart.
"""

import asyncio
import contextlib
import hashlib
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cache, partial
from threading import Lock
from typing import Any, cast
from weakref import WeakKeyDictionary

from ..actors import Fatal, Run, StepFailed
from ..eventlog import GraphError
from .objects import Changes, Unstorable, dump, load, outline

Function = Callable[[], Awaitable[Any]]

# Room is left in an id's 256 characters for a digest and a count.
_LONGEST_NAME = 200
# Each new reply starts the count of `Retry(attempts)` again, so that alone would never end them.
_MOST_ASKS_AGAIN = 3
# The most failed model calls in a row that release 2 went on from.
_FAILURES_SKIPPED = 64
# The key of a step's result, or the attribute of its error, that holds its changes.
_CHANGES = "graphfold_changes"
# A failure keeps no attribute over 16 KiB.
_MOST_CHARS_IN_AN_ERROR = 16_000

_uses: WeakKeyDictionary[Run, Counter[str]] = WeakKeyDictionary()
_uses_lock = Lock()
# The step that holds the whole run of an agent.
whole_run: ContextVar[str | None] = ContextVar("whole_run", default=None)


def fingerprint(*values: object) -> str:
    """A short digest of JSON values, the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def next_name(run: Run, label: str) -> str:
    """A name that this attempt has not used: the label, then `label#2`, and so on."""
    stem = _stem(label)
    # A step that comes back from the log makes none of its inner calls, so they count apart.
    key = f"{run.current_step}/{stem}"
    with _uses_lock:
        uses = _uses.setdefault(run, Counter())
        number = uses[key] = uses[key] + 1
    return stem if number == 1 else f"{stem}#{number}"


def is_in_step(run: Run) -> bool:
    """Whether the caller is in a step that no wait can make run again."""
    return run.current_step not in (None, whole_run.get())


def has_callback_steps(run: Run) -> bool:
    """False within a history of release 2, which made steps only of model and tool calls."""
    return run.patched("graphfold.callbacks")


class Conversation:
    """One run of a library's agent. `state` is what its tools share: `deps`, or the context."""

    def __init__(self, run: Run, label: str, state: object, *givens: object) -> None:
        """Those with one label are told apart by `state` and `givens`, and else by their order."""
        self.run = run
        self.state = state
        self.began_in = run.current_step
        self.is_new = has_callback_steps(run)
        found = outline([state, *givens])
        self._identity = fingerprint(found) if found else None
        self.number, self.name = self._take_name(_stem(label))
        self.prefix = f"{self.name}/"
        # The step of the latest reply, and whether a tool or a person has acted on that.
        self.reply: str | None = None
        self.has_acted = False
        self._rejection: StepFailed | None = None
        self._asks_again = 0
        self._changes: dict[int, Changes] = {}
        self._beginning, self._committing = asyncio.Lock(), asyncio.Lock()

    @property
    def has_callback_steps(self) -> bool:
        return self.is_new or has_callback_steps(self.run)

    async def step(
        self,
        name: str,
        function: Function,
        *,
        owner: object = None,
        has_state: bool = True,
        may_block: bool = False,
    ) -> Any:
        """A step that also keeps what it changed in `state`, and in `owner`.

        With `may_block`, the function may hand a plain one to a thread.
        """
        await self._begin()
        tracked = [self._changes_of(self.state), self._changes_of(owner)] if has_state else []
        was_called = False

        async def call(committing: contextlib.AsyncExitStack) -> object:
            nonlocal was_called
            was_called = True
            for changes in tracked:
                changes.begin_step()
            try:
                value, error = await function(), None
            except Exception as raised:
                value, error = None, raised
            finally:
                for changes in tracked:
                    changes.steps_in_flight -= 1
            if any(changes.has_any() for changes in tracked):
                # Each step's changes build on those before, so they are logged in that order.
                await committing.enter_async_context(self._committing)
            return _with_changes(name, tracked, value, error)

        try:
            async with contextlib.AsyncExitStack() as committing:
                make = partial(_step_with_thread, self.run) if may_block else self.run.aio.step
                stored = await make(name, partial(call, committing))
        except StepFailed as failed:
            if not was_called:
                _apply(tracked, getattr(failed, _CHANGES, ()))
            raise _with_its_class(failed)  # noqa: B904
        if not _is_wrapped(stored):
            return stored
        if not was_called:
            _apply(tracked, stored[_CHANGES])
        return stored["value"]

    async def callback(self, name: str, function: Function, **options: Any) -> Any:
        """A step for a function whose result may be any object."""
        if not self.has_callback_steps:
            return await function()

        async def call() -> object:
            value = await function()
            try:
                return dump(value)
            except Unstorable as error:
                raise Fatal(
                    f"{name!r} returned {error}, which a replay could not give back. "
                    "Return data: JSON values, dataclasses or pydantic models."
                ) from None

        return load(await self.step(name, call, **options))

    async def ask_model(
        self,
        label: str,
        request: Function,
        followers: Callable[[str, Any], Iterable[str]],
        has_state: bool = False,
    ) -> Any:
        """`followers` names the steps that may have looked at a reply, given its step and value."""
        run = self.run
        while True:
            name = next_name(run, label)
            try:
                reply = await self.step(name, request, has_state=has_state)
            except Exception as error:
                if _was_passed_over(run, name, error):
                    continue
                raise
            self.reply, self.has_acted, self._rejection = name, False, None
            if f"{name}/unusable" not in run.steps or self._asks_again >= _MOST_ASKS_AGAIN:
                return reply
            for follower in followers(name, reply):
                _ = follower in run.steps  # So the history does not wait for it to be asked for.
            # `reject` made this step fail. Only a retry runs it again.
            try:
                run_id = await run.aio.step(f"{name}/ask-again", lambda: run.run_id)
            except StepFailed as failed:
                self._rejection = failed
                return reply
            self._asks_again += run_id == run.run_id
            self.prefix += "again/"  # The next reply may use the same call ids.

    async def reject(self, error: Exception) -> Exception:
        """Gives the error to raise for an unusable reply, so that a retry asks the model again."""
        run, name, failed = self.run, self.reply, self._rejection
        if (
            name is None
            or self.has_acted
            or isinstance(error, StepFailed)
            or not self.has_callback_steps
        ):
            return error

        async def fail() -> None:
            raise error

        try:
            if f"{name}/unusable" not in run.steps:
                await run.aio.step(f"{name}/unusable", lambda: None)
            if failed is None:
                await run.aio.step(f"{name}/ask-again", fail)
        except StepFailed as raised:
            failed = raised
        vars(failed or error).update(vars(error))
        return failed or error

    async def wait(self, label: str, tool: str, arguments: object, answer: str) -> Any:
        self.has_acted = True
        ask = {"tool": tool, "arguments": arguments, "answer": answer}
        try:
            return await self.run.aio.wait(next_name(self.run, label), ask=ask)
        except GraphError as error:
            if error.reason != "wait_inside_step":
                raise
            raise Fatal(
                f"A call of {tool!r} must wait for an answer, but its agent runs inside step "
                f"{self.run.current_step!r}, which cannot wait. Run that agent outside any step: "
                "in pydantic-ai from an async tool with durable=False, and in the OpenAI SDK with "
                "as_tool(). A step of your own takes may_wait=True."
            ) from None

    async def ask_approval(self, label: str, tool: str, arguments: object) -> str | None:
        """Waits for a person. Gives None if they sent `true`, and else what to tell the model."""
        answer = await self.wait(label, tool, arguments, "true to approve, false or why not")
        if answer is True:
            return None
        why = f": {answer}" if isinstance(answer, str) else "."
        return f"This tool call was not approved{why}"

    def _take_name(self, label: str) -> tuple[int, str]:
        """The one that an earlier attempt began with the same identity, or else the first free."""
        run, first = self.run, None
        with _uses_lock:
            uses = _uses.setdefault(run, Counter())
            for number in itertools.count(1):
                name = label if number == 1 else f"{label}.{number}"
                if uses[f"{self.began_in}/{name}"]:
                    continue
                first = first or (number, name)
                if self._identity is None or f"{name}/begin" not in run.steps:
                    break
                if f"{name}/begin/{self._identity}" in run.steps:
                    first = number, name
                    break
            number, name = cast("tuple[int, str]", first)
            uses[f"{self.began_in}/{name}"] += 1
            return number, name

    async def _begin(self) -> None:
        """Logs the identity. As an inner step, it need not be reached by a later attempt."""
        if self._identity is None:
            return
        async with self._beginning:
            run, name, identity = self.run, f"{self.prefix}begin", self._identity
            if identity and name not in run.steps and run.patched(name):
                await run.aio.step(name, partial(run.aio.step, identity, lambda: None))
            self._identity = None

    def _changes_of(self, root: object) -> Changes:
        if id(root) not in self._changes:
            self._changes[id(root)] = Changes(root, self.run)
        return self._changes[id(root)]


def spend(run: Run, model: str, input_tokens: int, output_tokens: int, usd: float | None) -> None:
    """Says what a budget cannot count."""
    if not (tokens := input_tokens + output_tokens):
        _warn_once(f"{model} reports no usage, so no budget counts its calls.")
        return
    run.spend(tokens=tokens, input_tokens=input_tokens, output_tokens=output_tokens)
    if usd is None:
        _warn_once(
            f"No price is known for {model}, so a budget in usd does not count its calls. "
            "Limit tokens as well, or call run.spend(usd=...)."
        )
    elif usd:
        run.spend(usd=usd)


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("graphfold").warning("%s", message)


def _with_changes(name: str, tracked: list[Changes], value: object, error: Exception | None) -> Any:
    try:
        changes = [each.take() for each in tracked]
        if error is not None and len(json.dumps(changes)) > _MOST_CHARS_IN_AN_ERROR:
            raise Unstorable("more data than a failed step can keep")
    except Unstorable as problem:
        raise Fatal(
            f"{name!r} left {problem} in deps, the context or its hooks, which a replay could "
            "not restore. Keep data there, create such an object before the agent runs, or cache "
            "it in an attribute whose name starts with an underscore."
        ) from error
    if error is None:
        return {_CHANGES: changes, "value": value} if any(changes) or _is_wrapped(value) else value
    if any(changes):
        vars(error)[_CHANGES] = changes
    raise error


def _is_wrapped(value: Any) -> bool:
    return isinstance(value, dict) and _CHANGES in value


def _apply(tracked: list[Changes], stored: Iterable[list[Any]]) -> None:
    for changes, made in zip(tracked, stored, strict=False):
        if made:
            changes.apply(made)


async def _step_with_thread(run: Run, name: str, function: Function) -> Any:
    """A thread cannot be cancelled, so this is a plain step, whose result is kept even then."""
    loop, tasks, is_cancelled = asyncio.get_running_loop(), list[asyncio.Task[Any]](), False

    def start(outcome: "Future[Any]") -> None:
        tasks.append(task := asyncio.ensure_future(function()))
        task.add_done_callback(outcome.set_result)
        if is_cancelled:
            task.cancel()

    def call() -> object:
        outcome: Future[asyncio.Task[Any]] = Future()
        loop.call_soon_threadsafe(start, outcome)
        while not outcome.done():
            with contextlib.suppress(TimeoutError):
                outcome.result(0.5)
            if is_cancelled and not loop.is_running() and not outcome.done():
                raise asyncio.CancelledError
        return outcome.result().result()

    try:
        return await run.aio.step(name, call)
    except asyncio.CancelledError:
        is_cancelled = True
        for task in tasks:
            if not _awaits_a_thread(task):
                task.cancel()
            await asyncio.wait([task])  # A loop that `run_sync` drives would stop without it.
        raise


def _awaits_a_thread(task: "asyncio.Task[Any]") -> bool:
    coroutine: Any = task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        if frame.f_code.co_name in ("run_in_executor", "to_thread"):
            return True
        coroutine = coroutine.cr_await
    return False


def _is_of_release_2(error: BaseException | None) -> bool:
    return type(error) is StepFailed and error.__cause__ is None and not error.fatal


def _was_passed_over(run: Run, name: str, error: Exception) -> bool:
    """Release 2 kept too little of a model's error for a library to fall back from it again."""
    stem, _, number = name.partition("#")
    later = range(int(number or 1) + 1, int(number or 1) + _FAILURES_SKIPPED + 1)
    is_old = _is_of_release_2(error) or _is_of_release_2(error.__cause__)
    return is_old and any(f"{stem}#{each}" in run.steps for each in later)


def _with_its_class(failed: StepFailed) -> Exception:
    """Release 2 kept only the name of an error's class, by which the agent caught it."""
    kinds: list[type[Exception]] = [Exception] if _is_of_release_2(failed) else []
    for kind in kinds:
        if kind.__name__ == failed.failure.type and not issubclass(kind, StepFailed):
            with contextlib.suppress(TypeError):
                error = kind.__new__(kind)
                error.args, error.__cause__ = (failed.message,), failed
                vars(error)["message"] = failed.message
                return error
        kinds += type.__subclasses__(kind)
    return failed


def _stem(label: str) -> str:
    stem = re.sub(r"[^\w./:-]", "_", label)
    return stem if len(stem) <= _LONGEST_NAME else f"{stem[:_LONGEST_NAME]}-{fingerprint(label)}"
