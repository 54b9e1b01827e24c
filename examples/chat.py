"""A hotel's chat service: streamed replies, an approval, a payment's webhook and a cancellation.

    uvicorn --app-dir examples chat:app --workers 2 --timeout-graceful-shutdown 5

    curl localhost:8000/acme/chats/ann --json '{"text": "Please book the suite."}'
    curl -N localhost:8000/acme/chats/ann/events    # in another shell; it names the order
    curl localhost:8000/acme/approvals
    curl localhost:8000/acme/chats/ann/approval --json '{"order": "ORDER", "by": "bo", "ok": true}'
    curl localhost:8000/payments --json '{"order": "ORDER", "event": "evt-1"}'
    curl -X DELETE localhost:8000/acme/chats/ann    # before the payment, this frees the room
    curl localhost:8000/acme/usage

The model is a script, unless CHAT_MODEL names one at an OpenAI-compatible endpoint: set
OPENAI_BASE_URL, and OPENAI_API_KEY if it needs one. CHAT_STATE is the log's folder, and
CHAT_BOOKINGS the hotel's, with a file for each booking. Kill any or all workers at any point.
There is no login: a real service takes the tenant and `by` from its own, and checks who signed a
webhook.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import openai
from fastapi import Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field, ValidationError

from graphfold.actors import (
    AsyncHandle,
    AsyncSystem,
    Cancelled,
    Fatal,
    Limit,
    Retry,
    Run,
    StepFailed,
    agent,
    connect,
    current_run,
    step,
)
from graphfold.eventlog import GraphError

STATE = os.environ.get("CHAT_STATE", "chat-state")
BOOKINGS = Path(os.environ.get("CHAT_BOOKINGS", "bookings"))
MODEL = os.environ.get("CHAT_MODEL")

Tenant = Literal["acme", "globex"]
TOKENS_A_MONTH: dict[Tenant, int] = {"acme": 50_000_000, "globex": 500}
MODEL_RATE = Limit("model", per_minute=600, by="tenant")
PRICES = {"single": 90, "double": 140, "suite": 400}
APPROVAL_ABOVE = 200
PROMPT = f"You book hotel rooms, and are brief. A night costs: {PRICES}."
REMEMBERED_MESSAGES = 40
MOST_MODEL_CALLS = 5

Message = dict[str, Any]


class Book(BaseModel):
    """Book a room for one night. It returns once the guest has paid, or the booking is off."""

    room: Literal["single", "double", "suite"]


@dataclass
class Booking:
    order: str
    room: str
    price: int


# The agents and their steps.


@agent
async def chat(run: Run, history: list[Message] | None = None) -> None:
    """One turn. `again` then starts afresh, so the thousandth turn costs what the first did."""
    asked = [*(history or []), {"role": "user", "content": await run.aio.receive(type=str)}]
    try:
        text = await answer(run, [{"role": "system", "content": PROMPT}, *asked])
    except StepFailed:  # It is in the log, and the conversation goes on.
        text = "Something went wrong on our side. Please try again."
    await run.emit({"reply": text})
    run.again([*asked, {"role": "assistant", "content": text}][-REMEMBERED_MESSAGES:])


async def answer(run: Run, messages: list[Message]) -> str:
    for turn in range(MOST_MODEL_CALLS):
        messages.append(reply := await ask_model(messages))
        if not reply.get("tool_calls"):
            return reply.get("content") or ""
        for place, call in enumerate(reply["tool_calls"]):
            try:
                room = Book.model_validate_json(call["function"]["arguments"]).room
            except ValidationError:
                result = f"There is no such room. Choose from {', '.join(PRICES)}."
            else:
                order = f"{run.idempotency_key[:12]}-{turn}-{place}"
                result = await book(run, Booking(order, room, PRICES[room]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return "I could not work that out. Please put it another way."


async def book(run: Run, booking: Booking) -> str:
    """Holds the room while it waits. Any of these steps and waits may raise `Cancelled`."""
    try:
        await set_booking(booking, "held")
        refusal = await approval_and_payment(run, booking)
        await set_booking(booking, "freed" if refusal else "paid")
    except Cancelled:
        await set_booking(booking, "freed")
        raise
    return refusal or f"The {booking.room} is booked and paid, as order {booking.order}."


async def approval_and_payment(run: Run, booking: Booking) -> str | None:
    """Gives why the booking is off, if it is. Neither wait holds a task or a slot."""
    try:
        if booking.price > APPROVAL_ABOVE:
            await run.emit({"awaits": "approval", "order": booking.order})
            name, limit = f"approve-{booking.order}", timedelta(hours=8)
            if not await run.aio.wait(name, ask=booking, type=bool, timeout=limit):
                return "The manager declined the booking."
        await run.emit({"awaits": "payment", "order": booking.order})
        await run.aio.receive(f"paid-{booking.order}", timeout=timedelta(hours=1))
    except TimeoutError:
        return "The booking was not approved and paid in time."
    return None


@step(retry=Retry(5))
async def set_booking(booking: Booking, state: str) -> None:
    """Stands in for the hotel's API. To repeat it, as after a kill, does no harm."""
    BOOKINGS.mkdir(parents=True, exist_ok=True)
    (BOOKINGS / booking.order).write_text(f"{booking.room} {state}", encoding="utf-8")


@step(retry=Retry(4), timeout=120, limit=MODEL_RATE)
async def ask_model(messages: list[Message]) -> Message:
    """Text goes out as it comes. If this try fails, readers are told to take it back."""
    run = current_run()
    reply, tokens = await (real_model if MODEL else scripted_model)(run, messages)
    run.spend(tokens=tokens)
    return reply


async def real_model(run: Run, messages: list[Message]) -> tuple[Message, int]:
    tool = {"name": "book", "description": Book.__doc__, "parameters": Book.model_json_schema()}
    try:
        async with client().chat.completions.stream(
            model=MODEL,
            messages=messages,
            tools=[{"type": "function", "function": tool}],
            stream_options={"include_usage": True},
        ) as events:
            async for event in events:
                if event.type == "content.delta" and event.delta:
                    await run.stream_text(event.delta)
            completion = events.current_completion_snapshot
    except openai.APIStatusError as error:
        if error.status_code < 500 and error.status_code not in (408, 409, 429):
            raise Fatal(error) from error
        raise
    if completion.choices[0].finish_reason is None:
        raise ConnectionError("the model's stream ended early")
    calls = {"__all__": {"id": True, "type": True, "function": {"name", "arguments"}}}
    fields = {"content": True, "tool_calls": calls}
    message = completion.choices[0].message.model_dump(include=fields, exclude_none=True)
    return {"role": "assistant", **message}, getattr(completion.usage, "total_tokens", 0)


@cache
def client() -> openai.AsyncOpenAI:
    # graphfold does the retrying, so that the rate counts each call, and the log shows it.
    return openai.AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY") or "none", max_retries=0)


async def scripted_model(run: Run, messages: list[Message]) -> tuple[Message, int]:
    said, tokens = messages[-1]["content"], len(json.dumps(messages)) // 4
    if messages[-1]["role"] == "tool":
        text = said
    elif room := next((room for room in PRICES if room in said.lower()), None):
        function = {"name": "book", "arguments": json.dumps({"room": room})}
        call = {"id": "call", "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}, tokens
    else:
        text = "We have a single, a double and a suite. Which shall I book for you?"
    for place, word in enumerate(text.split(" ")):
        await run.stream_text(f" {word}" if place else word)
        await asyncio.sleep(0.02)
    return {"role": "assistant", "content": text}, tokens


@agent(cron="0 3 * * *", timezone="Europe/Berlin")
def nightly(run: Run, tick: datetime) -> int:
    return prune_turns(tick - timedelta(days=30))


@step
def prune_turns(before: datetime) -> int:
    """A conversation keeps its latest turn, and a tenant's spending stays counted."""
    with connect(STATE) as log:
        return len(log.prune(before, by="nightly"))


AGENTS = [chat, nightly]


# The web app. Every worker serves every route, and one of them runs the agents.

system = AsyncSystem(STATE, AGENTS, shared=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with system:
        for tenant, tokens in TOKENS_A_MONTH.items():
            await system.set_budget({"tenant": tenant}, per="month", tokens=tokens)
        await system.recover()
        yield


app = FastAPI(lifespan=lifespan)
STATUSES = {"run_not_found": 404, "graph_pruned": 410, "topic_full": 429}
STATUSES |= dict.fromkeys(["run_ended", "work_ended", "answer_conflict", "answer_too_late"], 409)


@app.exception_handler(GraphError)
async def refuse(request: Request, error: GraphError) -> JSONResponse:
    status = 422 if error.reason.startswith("invalid") else STATUSES.get(error.reason, 500)
    return JSONResponse({"reason": error.reason, "detail": str(error)}, status)


class Said(BaseModel):
    text: str = Field(max_length=10_000)
    # With one, a browser may send the message again if it got no response.
    key: str | None = None


class Approval(BaseModel):
    order: str
    by: str
    ok: bool


class Payment(BaseModel):
    order: str
    event: str


async def chat_named(tenant: Tenant, name: str) -> AsyncHandle[None]:
    return system.handle(f"{tenant}.{name}")


Chat = Annotated[AsyncHandle[None], Depends(chat_named)]


@app.post("/{tenant}/chats/{name}", status_code=202)
async def say(tenant: Tenant, name: str, said: Said) -> dict[str, bool]:
    handle = await system.start(chat, id=f"{tenant}.{name}", labels={"tenant": tenant})
    return {"is_new": await handle.post(said.text, key=said.key)}


@app.get("/{tenant}/chats/{name}/events")
async def events(handle: Chat, last_event_id: Annotated[int, Header()] = 0) -> StreamingResponse:
    """Server-sent events. Each id is a place in the log, so any worker can go on from it.

    A `partial` is a piece of text. A `retracted` lists the ids of those to take back.
    """
    subscription = handle.stream(after=last_event_id)

    async def lines() -> AsyncIterator[str]:
        async with subscription:
            async for each in subscription:
                yield f"id: {each.position}\nevent: {each.kind}\ndata: {json.dumps(each.value)}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


@app.delete("/{tenant}/chats/{name}", status_code=202)
async def cancel(handle: Chat) -> None:
    await handle.cancel(by="guest")


@app.get("/{tenant}/approvals")
async def approvals(tenant: Tenant) -> list[dict[str, Any]]:
    page = await system.find({"tenant": tenant}, waiting="answer_required")
    return [
        {"chat": found.id.partition(".")[2], **question.ask}
        for found in page.items
        for question in await system.handle(found.id).questions()
    ]


@app.post("/{tenant}/chats/{name}/approval", status_code=204)
async def approve(handle: Chat, approval: Approval) -> None:
    await handle.send(f"approve-{approval.order}", approval.ok, by=approval.by)


@app.post("/payments", status_code=204)
async def paid(payment: Payment) -> None:
    """It knows only the order. It may come early, or twice."""
    await system.post(f"paid-{payment.order}", payment, key=payment.event)


@app.get("/{tenant}/usage")
async def usage(tenant: Tenant) -> dict[str, float]:
    return await system.usage({"tenant": tenant}, per="month")


@app.get("/health")
async def health() -> dict[str, int | bool]:
    return {"pid": os.getpid(), "is_leader": system.is_leader}
