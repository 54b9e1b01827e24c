"""The operations that pydantic-ai hands to an engine, as steps and waits."""

import copy
from collections.abc import (
    Awaitable,
    Callable,
    Iterator,
    Sequence,
)
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, cast

from pydantic import JsonValue
from pydantic_ai import (
    ModelResponse,
    RunContext,
    RunUsage,
    durable_exec,
)
from pydantic_ai.exceptions import FallbackExceptionGroup

from ...actors import Run, current_run
from ..calls import Conversation, Function, next_name, spend

# The key of a tool's result that holds the usage of the agents that it ran.
_USAGE = "graphfold_usage"

# The innermost run of a pydantic-ai agent.
agent_run: ContextVar[Conversation] = ContextVar("conversation")
# In a tool's step: the usage that it may pass on, and how much of that inner steps have spent.
_passed_on: ContextVar[tuple[RunUsage, RunUsage] | None] = ContextVar("passed_on", default=None)


class StepBackend(durable_exec.JournalCallableOperationBackend[None]):
    def __init__(self, agent_name: str, default_model_id: str | None) -> None:
        config = durable_exec.RoleBasedOperationConfig(
            model=None, event=None, capability=None, tool=None
        )
        super().__init__(agent_name=agent_name, default_model_id=default_model_id, config=config)
        self._prefix = f"{agent_name}__"

    def execution_attempt(self) -> int:
        run = current_run()
        return 1 if run is None else run.attempt

    async def execute(
        self,
        *,
        operation_id: durable_exec.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        conversation, was_executed = current(), False
        run, is_request = conversation.run, isinstance(operation_id, durable_exec.ModelRequestId)
        contexts: list[RunContext[Any]] = [
            each for each in cache_key if isinstance(each, RunContext)
        ]

        async def execute_body() -> Any:
            nonlocal was_executed
            was_executed = True
            payload = await body()
            if is_request or isinstance(operation_id, durable_exec.ModelCompactMessagesId):
                _spend(run, _response_in(payload))
            return payload

        if isinstance(operation_id, durable_exec.ModelRequestId):
            # It leaves out the model, so that a replay finds the reply that a fallback gave.
            label = label_of("stream" if operation_id.streaming else "model")
            payload = await _request(conversation, label, execute_body, operation_id.streaming)
            _note_spent(contexts[-1].usage, _response_in(payload).usage)
        else:
            name = next_name(run, label_of(self._describe(operation_id, name, cache_key)))
            if isinstance(operation_id, durable_exec.ToolsetCallToolId):
                is_async = getattr(cache_key[-1], "is_async", operation_id.toolset_kind == "mcp")
                payload = await _call_tool(name, execute_body, contexts[0], not is_async)
            else:
                payload = await conversation.step(name, execute_body)
        durable_exec.record_durable_unit(executed=was_executed)
        return payload

    def _describe(
        self, operation_id: durable_exec.DurableOperationId, name: str, inputs: Sequence[Any]
    ) -> str:
        """What tells an operation from those of other tool calls, which run beside it."""
        if isinstance(operation_id, durable_exec.EventStreamHandlerId):
            event = inputs[0]
            return f"event:{event.event_kind}:{getattr(event, 'tool_call_id', '')}".rstrip(":")
        contexts: list[RunContext[Any]] = [each for each in inputs if isinstance(each, RunContext)]
        call = [f"{ctx.tool_name}:{ctx.tool_call_id}" for ctx in contexts if ctx.tool_call_id]
        if call and isinstance(operation_id, durable_exec.ToolsetCallToolId):
            return call[0]
        return ":".join([name.removeprefix(self._prefix), *call])


class Waits(durable_exec.ExternalEventWaiter):
    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        """The token is the wait's name, for `graph.send(work_id, token, payload)`."""
        run = this_run()
        token = next_name(run, label_of(f"wait:{name}"))
        asking = next_name(run, label_of(f"ask:{name}"))
        whole_name = f"{run.current_step}/{token}" if run.current_step else token
        answer = await current().step(asking, partial(ask, whole_name))
        if answer is not None:
            return answer
        seconds = None if timeout is None else timeout.total_seconds()
        try:
            return await run.aio.wait(token, ask=name, timeout=seconds)
        except TimeoutError:
            raise durable_exec.ExternalEventError(f"No answer came within {timeout}.") from None


def this_run() -> Run:
    """pydantic-ai calls an engine only in its durable context."""
    return cast("Run", current_run())


def current() -> Conversation:
    run, conversation = this_run(), agent_run.get(None)
    if conversation is None or conversation.run is not run:
        # Another capability's `wrap_run` comes before ours, and may call a durable operation.
        conversation = Conversation(run, "agent", None)
        conversation.prefix, conversation.began_in = "agent/", None
    return conversation


def label_of(what: str) -> str:
    conversation = current()
    is_inner = conversation.began_in != conversation.run.current_step
    return what if is_inner else conversation.prefix + what


def output_label(reply: str) -> str:
    return f"{reply.replace('#', '-')}/output"


async def _request(conversation: Conversation, label: str, body: Function, streams: bool) -> Any:
    def followers(name: str, payload: Any) -> Iterator[str]:
        yield output_label(name)
        for call in _response_in(payload).tool_calls:
            yield label_of(f"{call.tool_name}:{call.tool_call_id}")

    # A handler of events runs within a streamed request.
    ask = partial(conversation.ask_model, label, followers=followers, has_state=streams)
    return await keeping_groups(ask, body)


async def keeping_groups(make_step: Callable[[Function], Awaitable[Any]], body: Function) -> Any:
    async def call() -> Any:
        try:
            return await body()
        except FallbackExceptionGroup as group:
            raise _AllModelsFailed(f"{group.message}: {group.exceptions!r}") from group

    try:
        return await make_step(call)
    except _AllModelsFailed as failed:
        raise FallbackExceptionGroup(str(failed), [failed]) from None


class _AllModelsFailed(Exception):
    """Stands for a group in the log, since a step's failure never comes back as one."""


async def _call_tool(name: str, body: Function, ctx: RunContext[Any], may_block: bool) -> Any:
    """An agent that is given `usage=ctx.usage` adds to a copy, apart from the calls beside it."""
    conversation, total = current(), ctx.usage

    async def call() -> Any:
        before, spent = copy.copy(total), RunUsage()
        ctx.usage = usage = copy.copy(before)
        token = _passed_on.set((usage, spent))
        try:
            payload = await body()
        finally:
            _passed_on.reset(token)
            ctx.usage, left = total, usage - before - spent
            if left.total_tokens > 0:
                usd = None if left.cost is None else float(left.cost)
                delegate = f"the agent that {ctx.tool_name!r} runs"
                spend(conversation.run, delegate, left.input_tokens, left.output_tokens, usd)
        if (added := usage - before).has_values():
            payload[_USAGE] = durable_exec.JSON_CODEC.dump(RunUsage, added)
        return payload

    payload = await conversation.step(name, call, may_block=may_block)
    if _USAGE in payload:
        added = durable_exec.JSON_CODEC.load(RunUsage, payload.pop(_USAGE))
        total.incr(added)
        _note_spent(total, added)
    return payload


def _note_spent(usage: RunUsage, added: Any) -> None:
    if (passed_on := _passed_on.get()) is not None and passed_on[0] is usage:
        passed_on[1].incr(added)


def _response_in(payload: Any) -> ModelResponse:
    return durable_exec.JSON_CODEC.load(ModelResponse, payload.get("response", payload))


def _spend(run: Run, response: ModelResponse) -> None:
    usage, usd = response.usage, response.usage.cost
    if usd is None and response.model_name:
        with suppress(LookupError):  # pydantic-ai knows no price for this model.
            usd = response.cost().total_price
    model, price = f"the model {response.model_name!r}", None if usd is None else float(usd)
    spend(run, model, usage.input_tokens, usage.output_tokens, price)
