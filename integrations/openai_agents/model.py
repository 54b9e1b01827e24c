"""A model whose calls are steps."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any, cast

from agents import (
    Agent,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    OpenAIResponsesModel,
    Usage,
)
from agents.items import TResponseStreamEvent
from agents.models import get_default_model_settings
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseOutputItemDoneEvent,
    ResponseTextDeltaEvent,
)
from pydantic import TypeAdapter

from ...actors import Run, current_run
from ..calls import call_model, fingerprint, spend_tokens

# Inside a tool call, the usage that steps within it have already spent.
spent_in_tool: ContextVar[Usage | None] = ContextVar("spent_in_tool", default=None)

_USAGE = TypeAdapter(Usage)


@Model.register  # Not a subclass, so that all else that the SDK asks reaches the real model.
class DurableModel:
    def __init__(
        self, agent: Agent[Any], selection: Model | str | None, provider: ModelProvider
    ) -> None:
        self.selection = selection
        self._agent = agent
        self._provider = provider
        self._run = cast("Run", current_run())
        self._resolved = selection if isinstance(selection, Model) else None

    @property
    def _model(self) -> Model:
        if self._resolved is None:
            self._resolved = self._provider.get_model(cast("str | None", self.selection))
        return self._resolved

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def get_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: ModelSettings,
        *args: Any,
        **options: Any,
    ) -> ModelResponse:
        async def request() -> dict[str, Any]:
            response = await self._model.get_response(
                system_instructions, input, self._settings(model_settings), *args, **options
            )
            spend_tokens(self._run, response.usage.input_tokens, response.usage.output_tokens)
            return {
                "output": [item.to_dict(mode="json", warnings=False) for item in response.output],
                "usage": _USAGE.dump_python(response.usage, mode="json"),
                "response_id": response.response_id,
                "request_id": response.request_id,
                "raw_usage": response.raw_usage,
            }

        stored = await call_model(self._run, self._label("model", input, options), request)
        usage = _USAGE.validate_python(stored.pop("usage"))
        note_spent(usage.input_tokens, usage.output_tokens)
        # As the openai package builds replies: servers leave out fields that its types require.
        output = Response.construct(output=stored.pop("output")).output
        return ModelResponse(output, usage, **stored)

    async def stream_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: ModelSettings,
        *args: Any,
        **options: Any,
    ) -> AsyncIterator[TResponseStreamEvent]:
        """Passes events on as they come, but the last only when the reply is durable."""
        live: asyncio.Queue[TResponseStreamEvent | None] = asyncio.Queue()
        was_executed = False

        async def request() -> dict[str, object]:
            nonlocal was_executed
            was_executed = True
            events = self._model.stream_response(
                system_instructions, input, self._settings(model_settings), *args, **options
            )
            return await _read_stream(self._run, events, live)

        label = self._label("stream", input, options)
        step = asyncio.create_task(call_model(self._run, label, request))
        step.add_done_callback(lambda _: live.put_nowait(None))
        try:
            while (event := await live.get()) is not None:
                yield event
            completed = ResponseCompletedEvent.construct(None, **await step)
        finally:
            step.cancel()
            await asyncio.gather(step, return_exceptions=True)
        if usage := completed.response.usage:
            note_spent(usage.input_tokens, usage.output_tokens)
        if not was_executed:
            for event in _events_of(completed.response):
                yield event
        yield completed

    def _label(self, kind: str, input: Any, options: dict[str, Any]) -> str:
        """Names a request by its place in a conversation: the last prompt, and the calls since."""
        items: list[dict[str, Any]] = [{"content": input}] if isinstance(input, str) else input
        prompts = [place for place, item in enumerate(items) if item.get("role") == "user"]
        since = items[prompts[-1] if prompts else 0 :]
        calls = list(dict.fromkeys(item["call_id"] for item in since if item.get("call_id")))
        prompt = [item.get("content") for item in since[:1]]
        place = fingerprint(prompt, calls, options.get("previous_response_id"))
        return f"{self._agent.name}/{kind}-{len(calls)}-{place}"

    def _settings(self, settings: ModelSettings) -> ModelSettings:
        """The SDK applies a model's defaults only when it resolves the name itself."""
        if isinstance(self.selection, Model) or not isinstance(self._model, OpenAIResponsesModel):
            return settings
        defaults = get_default_model_settings(self.selection)
        return defaults.resolve(settings) if self._agent.model_settings == defaults else settings


def note_spent(input_tokens: int, output_tokens: int) -> None:
    if (spent := spent_in_tool.get()) is not None:
        spent.input_tokens += input_tokens
        spent.output_tokens += output_tokens


async def _read_stream(
    run: Run,
    events: AsyncIterator[TResponseStreamEvent],
    live: asyncio.Queue[TResponseStreamEvent | None],
) -> dict[str, object]:
    completed, items = None, list[Any]()
    async for event in events:
        if isinstance(event, ResponseCompletedEvent):
            completed = event
            continue
        if isinstance(event, ResponseOutputItemDoneEvent):
            items.append(event.item)
        elif isinstance(event, ResponseTextDeltaEvent) and event.delta:
            await run.emit(event.delta, partial=True)
        live.put_nowait(event)
    if completed is None:
        raise ModelBehaviorError("The model's stream ended before its reply was complete.")
    # Some servers send the items only one by one.
    completed.response.output = completed.response.output or items
    if usage := completed.response.usage:
        spend_tokens(run, usage.input_tokens, usage.output_tokens)
    return completed.to_dict(mode="json", warnings=False)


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
