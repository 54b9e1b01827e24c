"""`agent.run` as one step that may wait, so that a replay skips a finished run of an agent.

A capability's first hook comes after a set-up that reads every message, so this is a subclass.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import Agent, AgentRunResult, ModelMessage, durable_exec
from pydantic_ai._agent_graph import get_captured_run_messages

from ...actors import Fatal, Run, current_run
from ..calls import Conversation, fingerprint, whole_run
from ..objects import Unstorable, dump, is_frozen, load
from .steps import keeping_groups

# pyright: reportPrivateUsage=false

# Through these the caller sees more of a run than its result, which is all that a skip gives.
_WATCHED = ("usage", "event_stream_handler", "conversation", "workspace", "capabilities")
# Fits in a stored value, however it is escaped.
_PIECE_CHARS = 1 << 21
_RESULT = TypeAdapter(AgentRunResult[None])

# The conversation that `run` has named, for the agent's `wrap_run`.
named: ContextVar[tuple[object, Conversation] | None] = ContextVar("named", default=None)


def name_conversation(
    run: Run, agent: str, prompt: Any, deps: object, history: Sequence[ModelMessage]
) -> Conversation:
    """The prompt tells apart the runs of one agent, in whichever order they start."""
    parts = [prompt] if isinstance(prompt, str) else prompt or ()
    label = fingerprint(*[getattr(part, "identifier", None) or _text(part) for part in parts])
    said = "\0".join([_text(part) for message in history for part in message.parts])
    return Conversation(run, f"{agent}-{label}", deps, fingerprint(said) if said else None)


class SkippingAgent(Agent[Any, Any]):
    async def run(self, user_prompt: Any = None, **options: Any) -> Any:  # pyright: ignore
        call, run = partial(super().run, user_prompt, **options), current_run()
        engine = run and durable_exec.BaseDurabilityCapability[Any].from_agent(self)
        if run is None or engine is None or run.current_step or self._is_watched(options):
            return await call()
        history = list[ModelMessage](options.get("message_history") or ())
        deps, results = self._get_deps(options.get("deps")), list[AgentRunResult[Any]]()
        conversation = name_conversation(run, engine.name, user_prompt, deps, history)

        async def whole() -> object:
            conversation.prefix, conversation.began_in = "", run.current_step
            around = whole_run.set(run.current_step)
            try:
                results.append(await call())
            finally:
                whole_run.reset(around)
            return await _store(run, results[0], history)

        token = named.set((self, conversation))
        try:
            if not conversation.is_new or not is_frozen(deps):
                return await call()
            step = partial(run.aio.step, conversation.name, may_wait=True)
            stored = await keeping_groups(step, whole)
        finally:
            named.reset(token)
        return results[0] if results else await _restore(run, conversation.name, stored, history)

    def _is_watched(self, options: dict[str, Any]) -> bool:
        with suppress(LookupError):
            return not get_captured_run_messages().used
        root = self.root_capability
        has_watcher = root.has_on_event or root._has_get_workspace
        return has_watcher or any(options.get(name) is not None for name in _WATCHED)


async def _store(run: Run, result: AgentRunResult[Any], history: list[ModelMessage]) -> object:
    """Only the messages after those that it was given, or a conversation's log is quadratic."""
    messages = result.all_messages()
    same = [one is other or one == other for one, other in zip(history, messages, strict=False)]
    kept = [*same, False].index(False)
    state = dataclasses.replace(result._state, message_history=messages[kept:], metadata=None)
    text = _RESULT.dump_json(dataclasses.replace(result, output=None, _state=state)).decode()
    first, *rest = (text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS))
    names = [f"result-{place}-{fingerprint(piece)}" for place, piece in enumerate(rest)]
    for name, piece in zip(names, rest, strict=True):
        await run.aio.step(name, str, piece)
    try:
        own = dump((result.output, result.metadata))
    except Unstorable as error:
        raise Fatal(
            f"The agent's output or metadata holds {error}, which a replay could not give back. "
            "Keep data there, or pass usage=RunUsage(), so that this run is not stored whole."
        ) from None
    return {"output": own, "replaced": len(history) - kept, "result": first, "rest": names}


async def _restore(run: Run, step: str, stored: Any, history: list[ModelMessage]) -> object:
    rest = [await run.aio.step(f"{step}/{name}", str) for name in stored["rest"]]
    result = _RESULT.validate_json("".join([stored["result"], *rest]))
    result.output, result._state.metadata = load(stored["output"])
    result._state.message_history[:0] = history[: len(history) - stored["replaced"]]
    return result


def _text(part: object) -> str:
    content = getattr(part, "content", part)
    return content if isinstance(content, str) else type(part).__name__
