"""Durable pydantic-ai agents: `Agent(..., capabilities=[GraphfoldDurability()])`."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, cast

from ..actors import Run, Suspended, current_run
from .calls import ask_approval, call_model, call_step, fingerprint, next_name, spend_tokens
from .extras import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic import JsonValue
    from pydantic_ai import (
        AgentRunResult,
        AgentStreamEvent,
        DeferredToolRequests,
        DeferredToolResults,
        ModelResponse,
        PartDeltaEvent,
        PartStartEvent,
        RunContext,
        TextPart,
        TextPartDelta,
        ToolCallPart,
        ToolDenied,
        durable_exec,
    )
    from pydantic_ai.agent import EventStreamHandler
    from pydantic_ai.capabilities import CapabilityOrdering, HandleDeferredToolCalls, WrapRunHandler
    from pydantic_ai.models import Model
    from pydantic_ai.tools import AgentDepsT

__all__ = ["GraphfoldDurability"]

# The innermost run of a pydantic-ai agent: the step that it began in, and its name.
_agent_run: ContextVar[tuple[str | None, str]] = ContextVar("agent_run", default=(None, "agent"))


class GraphfoldDurability(durable_exec.BaseDurabilityCapability[AgentDepsT]):
    """Inside a run, makes an agent's model and tool calls steps, and its approvals waits.

    Outside a run it changes nothing. The arguments are those of pydantic-ai's other engines.
    """

    engine_spec: ClassVar = durable_exec.DurabilityEngineSpec(
        engine_name="graphfold",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=durable_exec.JSON_CODEC,
        # A replay then connects to an MCP server only when it has a call to make.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        control_flow_error_types=(Suspended,),
    )

    def __init__(
        self,
        *,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        handler = partial(_emit_text, event_stream_handler)
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._has_users_handler = event_stream_handler is not None

    @property
    def in_durable_context(self) -> bool:
        return current_run() is not None

    def get_durable_operation_backend(self) -> durable_exec.DurableOperationBackend[None]:
        return _Steps(self.name, self.default_model_id)

    def get_ordering(self) -> CapabilityOrdering:
        """An agent's own handler of deferred calls is asked before ours."""
        ordering = super().get_ordering()
        return replace(ordering, wrapped_by=(*ordering.wrapped_by, HandleDeferredToolCalls))

    def external_event_waiter(self) -> durable_exec.ExternalEventWaiter:
        return _Waits()

    async def durable_sleep(self, seconds: float) -> None:
        run = _run()
        await run.aio.sleep(next_name(run, _label(run, "sleep")), max(seconds, 0))

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        run = current_run()
        if run is None:
            return await handler()
        # The prompt tells apart the runs of one agent, in whichever order they start.
        parts = [ctx.prompt] if isinstance(ctx.prompt, str) else ctx.prompt or ()
        prompt = fingerprint(*[getattr(part, "identifier", None) or _text(part) for part in parts])
        label = f"{self.name}-{prompt}"
        count = next_name(run, label).rpartition("#")
        token = _agent_run.set((run.current_step, f"{label}.{count[2]}" if count[1] else label))
        try:
            with durable_exec.replay_scope():
                return await super().wrap_run(ctx, handler=handler)
        finally:
            _agent_run.reset(token)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Waits for the approvals and external results that the agent has no other way to get."""
        run = current_run()
        if run is None or _returns_requests(ctx.agent and ctx.agent.output_type):
            return None
        results = DeferredToolResults()

        async def approve(call: ToolCallPart) -> None:
            label = _label(run, f"approve:{call.tool_name}:{call.tool_call_id}")
            refusal = await ask_approval(run, label, call.tool_name, call.args_as_dict())
            results.approvals[call.tool_call_id] = True if refusal is None else ToolDenied(refusal)

        async def get_result(call: ToolCallPart) -> None:
            name = next_name(run, _label(run, f"result:{call.tool_name}:{call.tool_call_id}"))
            ask = {"tool": call.tool_name, "arguments": call.args_as_dict(), "answer": "its result"}
            results.calls[call.tool_call_id] = await run.aio.wait(name, ask=ask)

        waits = [*map(approve, requests.approvals), *map(get_result, requests.calls)]
        # All are asked before the first unanswered one ends the attempt.
        for outcome in await asyncio.gather(*waits, return_exceptions=True):
            if outcome is not None:
                raise outcome
        return results

    # The base streams every request once it has a handler. Ours only listens to those that do.
    @property
    def has_wrap_run_event_stream(self) -> bool:
        return self._has_users_handler

    def wrap_run_event_stream(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        if self._has_users_handler:
            return super().wrap_run_event_stream(ctx, stream=stream)
        return stream


class _Steps(durable_exec.JournalCallableOperationBackend[None]):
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
        run, was_executed = _run(), False
        is_request = isinstance(operation_id, durable_exec.ModelRequestId)

        async def execute_body() -> object:
            nonlocal was_executed
            was_executed = True
            payload = await body()
            if is_request or isinstance(operation_id, durable_exec.ModelCompactMessagesId):
                _spend(run, cast("dict[str, Any]", payload))
            return payload

        if isinstance(operation_id, durable_exec.ModelRequestId):
            # It leaves out the model, so that a replay finds the reply that a fallback gave.
            label = _label(run, "stream" if operation_id.streaming else "model")
            payload = await call_model(run, label, execute_body)
        else:
            label = _label(run, self._describe(operation_id, name, cache_key))
            payload = await call_step(run, next_name(run, label), execute_body)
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


class _Waits(durable_exec.ExternalEventWaiter):
    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        """The token is the wait's name, for `graph.send(work_id, token, payload)`."""
        run = _run()
        token = next_name(run, _label(run, f"wait:{name}"))
        asking = next_name(run, _label(run, f"ask:{name}"))
        answer = await call_step(run, asking, partial(ask, token))
        if answer is not None:
            return answer
        seconds = None if timeout is None else timeout.total_seconds()
        try:
            return await run.aio.wait(token, ask=name, timeout=seconds)
        except TimeoutError:
            raise durable_exec.ExternalEventError(f"No answer came within {timeout}.") from None


def _run() -> Run:
    """pydantic-ai calls an engine only in its durable context."""
    return cast("Run", current_run())


def _label(run: Run, what: str) -> str:
    began_in, agent_run = _agent_run.get()
    return f"{agent_run}/{what}" if began_in == run.current_step else what


def _text(part: object) -> str:
    content = getattr(part, "content", part)
    return content if isinstance(content, str) else type(part).__name__


def _returns_requests(output_type: object) -> bool:
    if isinstance(output_type, Sequence):
        return any(map(_returns_requests, cast("Sequence[object]", output_type)))
    return DeferredToolRequests in (output_type, *getattr(output_type, "__args__", ()))


def _spend(run: Run, payload: dict[str, Any]) -> None:
    response: ModelResponse = durable_exec.JSON_CODEC.load(
        ModelResponse, payload.get("response", payload)
    )
    spend_tokens(run, response.usage.input_tokens, response.usage.output_tokens)
    with suppress(LookupError):  # pydantic-ai knows no price for this model.
        if usd := response.usage.cost or (response.model_name and response.cost().total_price):
            run.spend(usd=float(usd))


async def _emit_text(
    handler: EventStreamHandler[Any] | None,
    ctx: RunContext[Any],
    events: AsyncIterable[AgentStreamEvent],
) -> None:
    """Emits a streamed reply's text as partials, on the events' way to the user's own handler."""
    run = current_run()

    async def emitting() -> AsyncIterator[AgentStreamEvent]:
        async for event in events:
            match event:
                case (
                    PartStartEvent(part=TextPart(content=text))
                    | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                ) if text and run is not None:
                    await run.emit(text, partial=True)
                case _:
                    pass
            yield event

    stream = emitting()
    if handler is not None:
        await handler(ctx, stream)
    async for _ in stream:
        pass
