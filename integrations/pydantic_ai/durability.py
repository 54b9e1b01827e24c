"""The capability, and what it adds to the operations that pydantic-ai makes durable."""

import asyncio
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Mapping,
    Sequence,
)
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

from pydantic import ValidationError
from pydantic_ai import (
    AbstractToolset,
    Agent,
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolDenied,
    UnexpectedModelBehavior,
    durable_exec,
)
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import CapabilityOrdering, HandleDeferredToolCalls, WrapRunHandler
from pydantic_ai.exceptions import ToolRetryError
from pydantic_ai.models import Model
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import DynamicToolset

from ...actors import Fatal, Suspended, current_run
from ..calls import has_callback_steps, is_in_step, next_name
from .steps import StepBackend, Waits, agent_run, current, label_of, output_label, this_run
from .whole_runs import SkippingAgent, name_conversation, named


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
        _suspends_by_ending_run=True,
    )

    # The tools that another capability's wrapper adds are steps too.
    _records_wrapper_toolset_leaves = True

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

    def for_agent(self, agent: Any) -> Any:
        if type(agent) is Agent:
            agent.__class__ = SkippingAgent
        return super().for_agent(agent)

    @property
    def in_durable_context(self) -> bool:
        return current_run() is not None

    def get_durable_operation_backend(self) -> durable_exec.DurableOperationBackend[None]:
        return StepBackend(self.name, self.default_model_id)

    def get_ordering(self) -> CapabilityOrdering:
        """An agent's own handler of deferred calls is asked before ours."""
        ordering = super().get_ordering()
        return replace(ordering, wrapped_by=(*ordering.wrapped_by, HandleDeferredToolCalls))

    def external_event_waiter(self) -> durable_exec.ExternalEventWaiter:
        return Waits()

    async def durable_sleep(self, seconds: float) -> None:
        run = this_run()
        await run.aio.sleep(next_name(run, label_of("sleep")), max(seconds, 0))

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        run = current_run()
        if run is None:
            return await handler()
        agent, conversation = named.get() or (None, None)
        if conversation is None or agent is not ctx.agent:
            conversation = name_conversation(run, self.name, ctx.prompt, ctx.deps, ctx.messages)
        token, outer = agent_run.set(conversation), named.set(None)
        try:
            with durable_exec.replay_scope():
                return await super().wrap_run(ctx, handler=handler)
        except UnexpectedModelBehavior as error:
            raise await conversation.reject(error)  # noqa: B904
        finally:
            named.reset(outer)
            agent_run.reset(token)

    def _record_wrapper_toolset_leaves_in_run(self) -> bool:
        return has_callback_steps(this_run())

    def get_wrapper_toolset(
        self, toolset: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT] | None:
        if (run := current_run()) is not None and not is_in_step(run):
            toolset.apply(_refuse_custom_toolset)
        return super().get_wrapper_toolset(toolset)

    async def wrap_tool_execute(self, ctx: RunContext[AgentDepsT], **call: Any) -> Any:
        is_refused = False
        try:
            return await super().wrap_tool_execute(ctx, **call)
        except (ModelRetry, ToolRetryError, UnexpectedModelBehavior):
            is_refused = True
            raise
        finally:
            if self.in_durable_context and not is_refused:
                current().has_acted = True

    async def wrap_output_process(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        """An output function and the output validators are one step, for the final output."""
        has_code = output_context.has_function or getattr(ctx.agent, "_output_validators", True)
        if not self.in_durable_context or ctx.partial_output or not has_code:
            return await handler(output)

        async def process() -> tuple[str, Any]:
            try:
                return "output", await handler(output)
            except ToolRetryError as error:
                return "feedback", error.tool_retry
            except (ModelRetry, ValidationError) as error:
                return "retry", str(error)

        conversation = current()
        name = next_name(conversation.run, output_label(conversation.reply or conversation.name))
        kind, value = await conversation.callback(name, process, may_block=True)
        if kind != "output":
            raise ToolRetryError(value) if kind == "feedback" else ModelRetry(value)
        conversation.has_acted = True
        return value

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Waits for the approvals and external results that the agent has no other way to get."""
        if current_run() is None or _returns_requests(ctx.agent and ctx.agent.output_type):
            return None
        conversation, results = current(), DeferredToolResults()

        async def approve(call: ToolCallPart) -> None:
            label = label_of(f"approve:{call.tool_name}:{call.tool_call_id}")
            refusal = await conversation.ask_approval(label, call.tool_name, call.args_as_dict())
            results.approvals[call.tool_call_id] = True if refusal is None else ToolDenied(refusal)

        async def get_result(call: ToolCallPart) -> None:
            label = label_of(f"result:{call.tool_name}:{call.tool_call_id}")
            result = await conversation.wait(
                label, call.tool_name, call.args_as_dict(), "its result"
            )
            results.calls[call.tool_call_id] = result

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


def _refuse_custom_toolset(toolset: AbstractToolset[Any]) -> None:
    """pydantic-ai gives an engine only the calls of the kinds that it knows."""
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(toolset).__mro__}
    is_known = isinstance(toolset, FunctionToolset | DynamicToolset | ExternalToolset)
    if not (is_known or type(toolset).__module__.startswith("pydantic_ai.")) and (
        "pydantic_ai.mcp.MCPToolset" not in kinds
    ):
        raise Fatal(
            f"A replay would repeat the calls of the toolset {type(toolset).__name__}. "
            "Give it to the agent as DynamicToolset(lambda ctx: toolset, id=...)."
        )


def _returns_requests(output_type: object) -> bool:
    if isinstance(output_type, Sequence):
        return any(map(_returns_requests, cast("Sequence[object]", output_type)))
    return DeferredToolRequests in (output_type, *getattr(output_type, "__args__", ()))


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
                    await run.stream_text(text)
                case _:
                    pass
            yield event

    stream = emitting()
    if handler is not None:
        await handler(ctx, stream)
    async for _ in stream:
        pass
