"""Answer a question from some files with a language model.

A supervisor has the model plan what to ask of each file, workers research the files side by side,
and a writer joins their notes. Any OpenAI-compatible endpoint will do:

    python examples/research.py --base-url http://127.0.0.1:8000/v1 --model NAME \\
        "What causes tides?" moon.txt sun.txt

Kill it at any point and run the same command again: finished model calls are not repeated.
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

from graphfold.actors import Agent, Fatal, Finish, Retry, RetryAfter, Run, System, Turn, Work
from graphfold.eventlog import GraphError

RETRY = Retry(4, delay=1.0)
LONGEST_WAIT = 120.0
ANSWER = "answer"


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
                extra_headers={"Idempotency-Key": run.run_id},
            )
        except openai.APIStatusError as error:
            if error.status_code < 500 and error.status_code not in (408, 409, 429):
                raise Fatal(error) from error
            if (seconds := requested_wait(error.response.headers)) is not None:
                say(run, f"the endpoint is busy (status {error.status_code}) for {seconds:g} s")
                raise RetryAfter(seconds) from error
            raise
        # Some servers answer 200 with an error, or with a page, in place of a completion.
        if not getattr(reply, "choices", None):
            instead = getattr(reply, "error", None) or reply
            raise ValueError(f"the endpoint sent no answer, but this: {str(instead)[:500]}")
        choice = reply.choices[0]
        tokens = reply.usage and reply.usage.total_tokens
        run.note({"model": self.name, "tokens": tokens, "finish_reason": choice.finish_reason})
        if choice.finish_reason == "length":
            say(run, f"the reply was cut off at {self.max_tokens} tokens (see --max-tokens)")
        if choice.message.refusal:
            raise Fatal(f"the model refused: {choice.message.refusal}")
        if not (text := (choice.message.content or "").strip()):
            raise ValueError(f"the model's answer is empty (finish reason: {choice.finish_reason})")
        return text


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
        states = {row.work_id: row.state for row in turn.view.readiness.work}
        if not states:
            plan = Work("plan", "planner", self.question, args=list(self.files), retry=RETRY)
            turn.schedule_update(add_work=[plan])
        elif states == {"plan": "completed"}:
            turn.schedule_update(add_work=self.work_for(turn.graph.output("plan")))
        elif states.get(ANSWER) == "completed":
            turn.schedule_update(finish=Finish([ANSWER], "answered"))

    def work_for(self, plan: dict[str, str]) -> list[Work]:
        readers = [
            Work(
                f"read-{number}",
                "reader",
                plan[name],
                args={"file": name, "text": text},
                retry=RETRY,
            )
            for number, (name, text) in enumerate(self.files.items(), 1)
        ]
        after = [reader.work_id for reader in readers]
        return [*readers, Work(ANSWER, "writer", self.question, after=after, retry=RETRY)]

    def plan(self, run: Run) -> dict[str, str]:
        reply = self.model.ask(
            run,
            f"Question: {run.instruction}\nFiles: {json.dumps(run.args)}\n\n"
            "Reply with only a JSON object that maps each file name to what to find out from it.",
        )
        try:
            asked = json.loads(reply[reply.find("{") : reply.rfind("}") + 1])
        except ValueError:
            asked = {}
        # A small model rarely keeps to the format. A file that it leaves out gets the question.
        asked = {name: ask for name, ask in asked.items() if isinstance(ask, str) and ask.strip()}
        if unplanned := [name for name in run.args if name not in asked]:
            run.note({"unplanned": unplanned, "reply": reply})
            say(run, f"no usable plan for {', '.join(unplanned)}; asking the question itself")
        return {name: asked.get(name, run.instruction) for name in run.args}

    def read(self, run: Run) -> dict[str, str]:
        prompt = f"{run.args['text']}\n\nUsing only the text above, briefly: {run.instruction}"
        return {"file": run.args["file"], "notes": self.model.ask(run, prompt)}

    def write(self, run: Run) -> str:
        notes = "\n\n".join(f"From {read['file']}: {read['notes']}" for read in run.inputs.values())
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
        "planner": research.plan,
        "reader": Agent(research.read, max_concurrency=options.concurrency),
        "writer": research.write,
    }
    # The same job resumes its graph. Another question, model or text gets a new one.
    job = json.dumps([options.question, options.model, options.max_tokens, research.files])
    with System(options.state, agents, supervisor=research.supervise) as system:
        graph = system.graph(f"research-{hashlib.sha256(job.encode()).hexdigest()[:12]}")
        for row in graph.view().readiness.work:
            if row.state == "failed":
                graph.retry(row.work_id, reason="the command was run again")
        result = graph.reconcile_and_wait()
        if not graph.is_closed:
            errors = result.failures or {"supervisor": result.supervisor_error}
            lines = [f"{name} failed: {error}" for name, error in errors.items()]
            sys.exit(printable("\n".join([*lines, "Run the same command to try again."])))
        print(printable(graph.output(ANSWER)))


if __name__ == "__main__":
    try:
        main()
    except GraphError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")
