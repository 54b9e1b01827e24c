"""A model whose calls are steps."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import genai_prices
from agents import Model, ModelBehaviorError, ModelProvider, ModelResponse, Usage
from agents.items import TResponseStreamEvent
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseOutputItemDoneEvent,
    ResponseTextDeltaEvent,
)
from pydantic import TypeAdapter

from ...actors import Run
from ..calls import Function, fingerprint, spend
from .conversation import AFTER_A_REPLY, AgentRun, current, since_the_prompt

_USAGE = TypeAdapter(Usage)


def durable_model(selection: Any) -> Any:
    """A name is left for the provider."""
    if isinstance(selection, DurableModel):
        selection = selection.wrapped
    return DurableModel(selection) if isinstance(selection, Model) else selection


class DurableProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, is_ours: bool) -> None:
        self._provider = provider
        self._is_ours = is_ours

    def get_model(self, model_name: str | None) -> Model:
        conversation = current()
        given = conversation and getattr(conversation.agent, "model_provider", None)
        return durable_model((given or self._provider).get_model(model_name))

    async def close_if_ours(self) -> None:
        """As the SDK closes the provider that it makes for a run."""
        if self._is_ours:
            await self._provider.aclose()


@Model.register  # Not a subclass, so that all else that the SDK asks reaches the real model.
class DurableModel:
    def __init__(self, model: Model) -> None:
        self.wrapped = model

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    async def get_response(
        self, system_instructions: str | None, input: Any, *args: Any, **options: Any
    ) -> ModelResponse:
        call = partial(self.wrapped.get_response, system_instructions, input, *args, **options)
        if (conversation := current()) is None:
            return await call()

        async def request() -> dict[str, Any]:
            response = await call()
            self._spend(conversation.run, response.usage)
            return {
                "output": [item.to_dict(mode="json", warnings=False) for item in response.output],
                "usage": _USAGE.dump_python(response.usage, mode="json"),
                "response_id": response.response_id,
                "request_id": response.request_id,
                "raw_usage": response.raw_usage,
                "end_turn": response.end_turn,
                "checkpoint_reason": response.checkpoint_reason,
            }

        stored = await _ask(conversation, "model", input, options, request)
        usage = _USAGE.validate_python(stored.pop("usage"))
        # As the openai package builds replies: servers leave out fields that its types require.
        output = Response.construct(output=stored.pop("output")).output
        return ModelResponse(output, usage, **stored)

    async def stream_response(
        self, system_instructions: str | None, input: Any, *args: Any, **options: Any
    ) -> AsyncIterator[TResponseStreamEvent]:
        """Passes events on as they come, but the last only when the reply is durable."""
        call = partial(self.wrapped.stream_response, system_instructions, input, *args, **options)
        if (conversation := current()) is None:
            async for event in call():
                yield event
            return
        live: asyncio.Queue[TResponseStreamEvent | None] = asyncio.Queue()
        was_executed = False

        async def request() -> dict[str, object]:
            nonlocal was_executed
            was_executed = True
            completed = await _read_stream(conversation.run, call(), live)
            self._spend(conversation.run, completed.response.usage or Usage())
            return completed.to_dict(mode="json", warnings=False)

        step = asyncio.create_task(_ask(conversation, "stream", input, options, request))
        step.add_done_callback(lambda _: live.put_nowait(None))
        try:
            while (event := await live.get()) is not None:
                yield event
            completed = ResponseCompletedEvent.construct(None, **await step)
        finally:
            step.cancel()
            await asyncio.gather(step, return_exceptions=True)
        if not was_executed:
            for event in _events_of(completed.response):
                yield event
        yield completed

    def _spend(self, run: Run, usage: Any) -> None:
        name, usd = str(getattr(self.wrapped, "model", type(self.wrapped).__name__)), None
        tokens = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=getattr(usage.input_tokens_details, "cached_tokens", None),
        )
        with suppress(LookupError, ValueError):
            usd = float(genai_prices.calc_price(tokens, name).total_price)
        spend(run, f"the model {name!r}", usage.input_tokens, usage.output_tokens, usd)


async def _ask(
    conversation: AgentRun, kind: str, input: Any, options: dict[str, Any], request: Function
) -> Any:
    """Names a request by its place in a conversation: the last prompt, and the calls since."""
    since = since_the_prompt(input)
    calls = list(dict.fromkeys(item["call_id"] for item in since if item.get("call_id")))
    prompt = [item.get("content") for item in since[:1]]
    place = fingerprint(prompt, calls, options.get("previous_response_id"))
    return await conversation.ask_model(
        conversation.label(f"{kind}-{len(calls)}-{place}"),
        request,
        lambda name, _: [f"{name}/{what}" for what in AFTER_A_REPLY],
    )


async def _read_stream(
    run: Run,
    events: AsyncIterator[TResponseStreamEvent],
    live: asyncio.Queue[TResponseStreamEvent | None],
) -> ResponseCompletedEvent:
    completed, items = None, list[Any]()
    async for event in events:
        if isinstance(event, ResponseCompletedEvent):
            completed = event
            continue
        if isinstance(event, ResponseOutputItemDoneEvent):
            items.append(event.item)
        elif isinstance(event, ResponseTextDeltaEvent) and event.delta:
            await run.stream_text(event.delta)
        live.put_nowait(event)
    if completed is None:
        raise ModelBehaviorError("The model's stream ended before its reply was complete.")
    # Some servers send the items only one by one.
    completed.response.output = completed.response.output or items
    return completed


def _events_of(response: Response) -> Iterator[TResponseStreamEvent]:
    """A stored reply as a short stream, with each text in one piece."""
    for place, item in enumerate(response.output):
        for index, part in enumerate(item.content if item.type == "message" else ()):
            if part.type == "output_text":
                yield ResponseTextDeltaEvent.construct(
                    type="response.output_text.delta",
                    delta=part.text,
                    item_id=item.id,
                    output_index=place,
                    content_index=index,
                    logprobs=[],
                    sequence_number=0,
                )
        yield ResponseOutputItemDoneEvent.construct(
            type="response.output_item.done", item=item, output_index=place, sequence_number=0
        )
