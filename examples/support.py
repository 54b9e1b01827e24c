"""A support agent: a tool loop on the openai SDK, in which a refund waits for a person.

Any OpenAI-compatible endpoint that can call tools will do. If it needs a key, set OPENAI_API_KEY.

    export OPENAI_BASE_URL=http://127.0.0.1:8000/v1
    python examples/support.py --model NAME ticket-7 "Order A-100 arrived broken. Refund it."
    python examples/support.py --model NAME ticket-7 --approve 25    # or --approve, or --refuse

Kill it at any point and run the same command again: no finished model call or refund is repeated.
The "bank" is the file refunds.jsonl, which gets a line for each refund.
"""

import argparse
import getpass
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
import openai

from graphfold.actors import Fatal, Graph, Retry, Run, System, Work
from graphfold.eventlog import GraphError

ORDERS = {"A-100": {"item": "teapot", "paid": 40}, "B-200": {"item": "kettle", "paid": 65}}
PROMPT = "You handle support tickets. Look an order up before you refund it. Be brief."
WORK = "support"
A_WEEK = 7 * 86400
AS_ASKED = object()


class LookUp(msgspec.Struct):
    """Find what an order was for, and what was paid."""

    order: str


class Refund(msgspec.Struct):
    """Pay money back for an order. A person checks it first."""

    order: str
    amount: Annotated[float, msgspec.Meta(gt=0)]


TOOLS = {"look_up": LookUp, "refund": Refund}
TOOL_SCHEMAS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": kind.__doc__,
            "parameters": msgspec.json.schema(kind)["$defs"][kind.__name__],
        },
    }
    for name, kind in TOOLS.items()
]


class Support:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        # graphfold does the retrying, so that every failed call is in the log.
        self.client = openai.OpenAI(
            api_key=os.environ.get("OPENAI_API_KEY") or "none", max_retries=0
        )

    def __call__(self, run: Run) -> str:
        """After a wait or a crash this starts again from the top, and rebuilds `messages`."""
        messages: list[Any] = [
            {"role": "system", "content": PROMPT},
            {"role": "user", "content": run.instruction},
        ]
        for turn in range(self.options.max_turns):
            reply = run.step(f"model-{turn}", self.ask_model, run, messages, retry=Retry(4))
            messages.append(reply)
            if not reply.get("tool_calls"):
                return reply.get("content", "")
            # Named by place, since some servers give every call the same id.
            for place, call in enumerate(reply["tool_calls"]):
                result = self.use_tool(run, f"{turn}.{place}", call["function"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        raise Fatal(f"the model gave no answer in {self.options.max_turns} turns")

    def ask_model(self, run: Run, messages: list[Any]) -> dict[str, Any]:
        try:
            reply = self.client.chat.completions.create(
                model=self.options.model,
                messages=messages,
                tools=TOOL_SCHEMAS,
                max_completion_tokens=self.options.max_tokens,
            )
        except openai.APIStatusError as error:
            if error.status_code < 500 and error.status_code not in (408, 409, 429):
                raise Fatal(error) from error
            raise
        if not getattr(reply, "choices", None):
            raise ValueError(f"the endpoint sent no answer, but this: {str(reply)[:500]}")
        run.spend(tokens=reply.usage.total_tokens if reply.usage else 0)
        message = reply.choices[0].message
        if not (message.content or message.tool_calls):
            raise ValueError(f"the model's answer is empty ({reply.choices[0].finish_reason})")
        return message.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True)

    def use_tool(self, run: Run, place: str, call: dict[str, str]) -> str:
        """A bad call gets a message that the model can act on."""
        if call["name"] not in TOOLS:
            return f"There is no such tool. Use one of: {', '.join(TOOLS)}."
        try:
            request = msgspec.json.decode(call["arguments"], type=TOOLS[call["name"]])
        except msgspec.DecodeError as error:
            return f"Bad arguments: {error}."
        if request.order not in ORDERS:
            return "There is no such order."
        if isinstance(request, LookUp):
            return run.step(f"look-up-{place}", lambda: json.dumps(ORDERS[request.order]))
        try:
            amount = run.wait(f"approve-{place}", ask=request, timeout=A_WEEK, type=float)
        except TimeoutError:
            return "Nobody approved the refund in time."
        if amount <= 0:
            return "A person refused the refund."
        return run.step(f"refund-{place}", self.refund, request.order, amount, replay="confirm")

    def refund(self, order: str, amount: float) -> str:
        with self.options.bank.open("a", encoding="utf-8") as bank:
            print(json.dumps({"order": order, "amount": amount}), file=bank)
        return f"Refunded {amount:g}."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ticket")
    parser.add_argument("message", nargs="?", help="what the customer wrote, for a new ticket")
    answer = parser.add_mutually_exclusive_group()
    answer.add_argument("--approve", nargs="?", type=float, const=AS_ASKED, metavar="AMOUNT")
    answer.add_argument("--refuse", dest="approve", action="store_const", const=0.0)
    parser.add_argument("--model", required=True)
    parser.add_argument("--state", default="support-state", help="the log's folder")
    parser.add_argument("--bank", type=Path, default=Path("refunds.jsonl"))
    parser.add_argument("--max-turns", type=int, default=20)
    parser.add_argument("--max-tokens", type=int, default=400, help="for each model call")
    return parser.parse_args()


def answer(graph: Graph, amount: object) -> None:
    if not (questions := graph.questions()):
        print("No refund is waiting for an answer.", file=sys.stderr)
    for question in questions:
        value = question.ask["amount"] if amount is AS_ASKED else amount
        graph.send(question.work_id, question.name, value, by=getpass.getuser())


def report(graph: Graph, options: argparse.Namespace) -> int:
    result = graph.reconcile_and_wait()
    if WORK in result.failures:
        print(printable(f"Failed: {result.failures[WORK]}"), file=sys.stderr)
        return 1
    if WORK not in result.deferred:
        print(printable(graph.output(WORK)))
    elif questions := graph.questions():
        ask = questions[0].ask
        print(f"Refund {ask['amount']:g} for order {ask['order']}?")
        print("Run this again with --approve, --approve AMOUNT or --refuse.")
    else:
        print(f"Waiting ({result.deferred[WORK].reason}). See: graphfold inbox {options.state}")
    print(f"{graph.usage().get('tokens', 0):.0f} tokens so far", file=sys.stderr)
    return 0


def printable(text: str) -> str:
    """A model's words must not reach a terminal as control sequences."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def main() -> int:
    options = parse_arguments()
    try:
        with System(options.state, {"support": Support(options)}) as system:
            graph = system.graph(options.ticket)
            if options.message is not None:
                graph.schedule_update([Work(WORK, "support", options.message)])
            if options.approve is not None:
                answer(graph, options.approve)
            return report(graph, options)
    except GraphError as error:
        print(printable(str(error)), file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
