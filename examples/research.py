"""Answer a question from some files with a language model.

The model supervises, through graphfold's tools: it has readers research the files side by side,
has a writer join their notes, and finishes. Any OpenAI-compatible endpoint with tool calls will do:

    python examples/research.py --base-url http://127.0.0.1:8000/v1 --model NAME \\
        "What causes tides?" moon.txt sun.txt

Kill it at any point and run the same command again: finished work and turns are not repeated.
If the endpoint needs a key, set OPENAI_API_KEY.
"""

import argparse
import contextlib
import email.utils
import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Mapping
from datetime import UTC
from pathlib import Path

import openai
from msgspec.structs import replace
from openai.types.chat import ChatCompletion, ChatCompletionMessage

from graphfold.actors import Agent, Fatal, Retry, RetryAfter, Run, System, Turn, Work
from graphfold.eventlog import GraphError
from graphfold.integrations.tools import graph_tools

RETRY = Retry(4, delay=1.0)
LONGEST_WAIT = 120.0
CALLS_IN_A_TURN = 12
AGENTS = {
    "reader": 'Answers its instruction from one file, which you name in args: {"file": NAME}.',
    "writer": "Answers its instruction from the notes of the readers that it comes after.",
}
BRIEF = """\
You supervise research into this question: {question}
The files are: {files}
Add a reader for each file that may help, and one writer after them. Then yield. Replace work that \
failed, if that can help. Once the writer has completed, finish with it as the only result.
The graph now: {view}"""


class Model:
    def __init__(self, options: argparse.Namespace) -> None:
        self.name = options.model
        self.max_tokens = options.max_tokens
        # graphfold does the retrying, so that every attempt is in the log.
        self.client = openai.OpenAI(
            base_url=options.base_url,
            api_key=os.environ.get("OPENAI_API_KEY") or "none",
            timeout=options.timeout,
            max_retries=0,
        )

    def ask(self, run: Run, prompt: str) -> str:
        say(run, f"attempt {run.attempt}")
        try:
            reply = self.client.chat.completions.create(
                model=self.name,
                messages=[{"role": "user", "content": prompt}],
                max_tokens=self.max_tokens,
                extra_headers={"Idempotency-Key": run.idempotency_key},
            )
        except openai.APIStatusError as error:
            if error.status_code < 500 and error.status_code not in (408, 409, 429):
                raise Fatal(error) from error
            if (seconds := requested_wait(error.response.headers)) is not None:
                say(run, f"the endpoint is busy (status {error.status_code}) for {seconds:g} s")
                raise RetryAfter(seconds) from error
            raise
        choice = checked(reply).choices[0]
        tokens = reply.usage and reply.usage.total_tokens
        run.note({"model": self.name, "tokens": tokens, "finish_reason": choice.finish_reason})
        if choice.finish_reason == "length":
            say(run, f"the reply was cut off at {self.max_tokens} tokens (see --max-tokens)")
        if choice.message.refusal:
            raise Fatal(f"the model refused: {choice.message.refusal}")
        if not (text := (choice.message.content or "").strip()):
            raise ValueError(f"the model's answer is empty (finish reason: {choice.finish_reason})")
        return text

    def call_tools(self, messages: list, tools: list[dict]) -> ChatCompletionMessage:
        # A turn is no run, so here the openai package does the retrying.
        reply = self.client.with_options(max_retries=2).chat.completions.create(
            model=self.name, messages=messages, tools=tools, max_tokens=4 * self.max_tokens
        )
        return checked(reply).choices[0].message


def checked(reply: ChatCompletion) -> ChatCompletion:
    """Some servers answer 200 with an error, or with a page, in place of a completion."""
    if not getattr(reply, "choices", None):
        instead = getattr(reply, "error", None) or reply
        raise ValueError(f"the endpoint sent no answer, but this: {str(instead)[:500]}")
    return reply


def requested_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds, up to LONGEST_WAIT, that a reply asks for in milliseconds, seconds or a date."""
    for name, seconds_in in (
        ("retry-after-ms", lambda text: float(text) / 1000),
        ("retry-after", float),
        ("retry-after", seconds_until),
    ):
        with contextlib.suppress(KeyError, ValueError):
            if (seconds := seconds_in(headers[name])) >= 0:
                return min(seconds, LONGEST_WAIT)
    return None


def seconds_until(http_date: str) -> float:
    date = email.utils.parsedate_to_datetime(http_date)
    # HTTP's oldest form of a date names no zone, and means GMT.
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())


class Research:
    """The agents and the supervisor. All that they need in order to resume is in the log."""

    def __init__(self, model: Model, question: str, files: dict[str, str]) -> None:
        self.model = model
        self.question = question
        self.files = files

    def supervise(self, turn: Turn) -> None:
        """Lets the model call tools until it yields or finishes. Its updates commit on return."""
        tools = {tool.name: tool for tool in graph_tools(turn, agents=AGENTS, prepare=self.prepare)}
        offered = [
            {
                "type": "function",
                "function": {
                    "name": name,
                    "description": t.description,
                    "parameters": t.parameters,
                },
            }
            for name, t in tools.items()
        ]
        view = tools["view_agent_graph"]({})
        brief = BRIEF.format(question=self.question, files=json.dumps(list(self.files)), view=view)
        messages: list = [{"role": "user", "content": brief}]
        for _ in range(CALLS_IN_A_TURN):
            message = self.model.call_tools(messages, offered)
            messages.append(message)
            if not message.tool_calls:
                messages.append({"role": "user", "content": "Go on by calling a tool."})
            for call in message.tool_calls or ():
                tool = tools.get(call.function.name)
                text = tool(call.function.arguments) if tool else '{"error": "no such tool"}'
                reply = json.loads(text)
                if reply.get("yielded") or reply.get("finished"):
                    return
                messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        raise ValueError(f"the model neither yielded nor finished in {CALLS_IN_A_TURN} calls")

    def prepare(self, work: Work) -> Work:
        """Gives a reader its file's text, and all work its retries."""
        if work.agent == "writer":
            if not work.after:
                raise GraphError("no_notes", "a writer needs readers in `after`.")
            return replace(work, retry=RETRY)
        name = (work.args or {}).get("file")
        if name not in list(self.files):
            raise GraphError("unknown_file", f"set args.file to one of {list(self.files)}.")
        return replace(work, args={"file": name, "text": self.files[name]}, retry=RETRY)

    def read(self, run: Run) -> str:
        prompt = f"{run.args['text']}\n\nUsing only the text above, briefly: {run.instruction}"
        return f"From {run.args['file']}: {self.model.ask(run, prompt)}"

    def write(self, run: Run) -> str:
        notes = "\n\n".join(run.inputs.values())
        return self.model.ask(
            run, f"{notes}\n\nUsing only the notes above, answer this: {run.instruction}"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question")
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text files")
    parser.add_argument("--base-url", required=True, help="the endpoint, usually ending in /v1")
    parser.add_argument("--model", required=True)
    parser.add_argument("--state", default="research-state", help="the log's folder")
    parser.add_argument("--max-tokens", type=int, default=400, help="for each model call")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each model call")
    parser.add_argument("--concurrency", type=int, default=4, help="files read at once")
    return parser.parse_args()


def read_files(paths: list[Path]) -> dict[str, str]:
    files = {}
    for path in paths:
        try:
            files[str(path)] = path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            sys.exit(f"cannot read {path}: {error}")
    return files


def say(run: Run, text: str) -> None:
    sys.stderr.write(printable(f"{run.work_id}: {text}\n"))


def printable(text: str) -> str:
    """A model's words must not reach a terminal as control sequences."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def main() -> None:
    options = parse_arguments()
    logging.basicConfig(format="%(message)s")
    research = Research(Model(options), options.question, read_files(options.files))
    agents = {
        "reader": Agent(research.read, max_concurrency=options.concurrency),
        "writer": research.write,
    }
    # The same job resumes its graph. Another question, model or text gets a new one.
    job = json.dumps([options.question, options.model, options.max_tokens, research.files])
    with System(
        options.state, agents, supervisor=research.supervise, max_supervisor_turns=10
    ) as system:
        graph = system.graph(f"research-{hashlib.sha256(job.encode()).hexdigest()[:12]}")
        if not graph.is_closed:
            for row in graph.list_work("failed").work:
                graph.retry(row.work_id, reason="the command was run again")
            graph.wake()  # It gives a supervisor that failed, or ran out of turns, another go.
        result = graph.reconcile_and_wait()
        finish = graph.view().schedule.finish
        if finish is None or not finish.result_ids or result.failures.keys() & finish.result_ids:
            lines = [f"{name} failed: {error}" for name, error in result.failures.items()]
            if finish is None:
                lines += [
                    f"The supervisor: {result.supervisor_error}",
                    "Run the same command again.",
                ]
            else:
                lines += [
                    f"The model gave up: {finish.reason}",
                    "Use another --state to try again.",
                ]
            sys.exit(printable("\n".join(lines)))
        print(printable("\n\n".join(map(graph.output, finish.result_ids))))


if __name__ == "__main__":
    try:
        main()
    except GraphError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")
