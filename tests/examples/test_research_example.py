import runpy
import threading
from argparse import Namespace
from collections import defaultdict
from unittest import mock

import pytest
from support import PATIENCE
from support.chat_server import tool_results
from support.hosting import REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "research.py"
FILES = {"moon.txt": "The moon pulls.", "sun.txt": "The sun pulls less."}
ROLES = {"You supe": "supervise", "The moon": "moon", "The sun ": "sun"}
YIELD = ("yield_agent_graph", {})
FINISH = [("update_agent_graph", {"finish": {"result_ids": ["answer"]}})]


def reader(name, instruction):
    args = {"file": f"{name}.txt"}
    return {"work_id": name, "agent": "reader", "instruction": instruction, "args": args}


WRITER = {"work_id": "answer", "agent": "writer", "instruction": "Tides?", "after": ["moon", "sun"]}
WORK = [reader("moon", "How hard?"), reader("sun", "Tides?"), WRITER]
PLAN = [("update_agent_graph", {"add_work": WORK}), YIELD]


class Endpoint:
    """`script` holds what the model does, per role, before it answers as usual."""

    def __init__(self):
        self.script = defaultdict(list)
        self.requests = defaultdict(list)
        self.hanging, self.released = threading.Event(), threading.Event()

    def __call__(self, request):
        role = ROLES.get(request["messages"][0]["content"][:8], "write")
        self.requests[role].append(request)
        step = self.script[role].pop(0) if self.script[role] else f"<{role}>"
        if step != "hang":
            return step
        self.hanging.set()
        self.released.wait(PATIENCE)
        return None

    def calls(self):
        return {role: len(requests) for role, requests in self.requests.items()}

    def prompt(self, role):
        return self.requests[role][-1]["messages"][0]["content"]


@pytest.fixture
def endpoint(chat):
    chat.reply = Endpoint()
    yield chat.reply
    chat.reply.released.set()


@pytest.fixture
def research(start_python, chat, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    options = ["--base-url", chat.url, "--model", "mock", "--concurrency", 1]
    return lambda: start_python(EXAMPLE, *options, "Tides?", *FILES)


def test_a_killed_run_repeats_only_the_call_that_was_cut_short(research, endpoint):
    endpoint.script["supervise"] = [PLAN, FINISH]
    endpoint.script["sun"] = ["hang"]
    endpoint.script["write"] = [429, "Both.\x1b[2J"]
    host = research()
    assert endpoint.hanging.wait(PATIENCE), host.stderr
    host.kill()

    for _ in range(2):
        assert research().output() == "Both.\\x1b[2J\n"
        assert endpoint.calls() == {"supervise": 2, "moon": 1, "sun": 2, "write": 2}
    assert len({request["headers"]["Idempotency-Key"] for request in endpoint.requests["sun"]}) == 1
    assert endpoint.prompt("moon").endswith("How hard?")
    assert endpoint.prompt("sun").endswith("Tides?")
    assert endpoint.prompt("write").startswith("From moon.txt: <moon>\n\nFrom sun.txt: <sun>")


def test_a_refused_call_is_reported_and_the_next_run_tries_it_again(research, endpoint):
    endpoint.script["supervise"] = [PLAN, 401, 401, 401]
    endpoint.script["moon"] = [401]
    endpoint.script["sun"] = ["It pulls…"]
    host = research()
    assert host.wait() == 1
    assert "sun: the reply was cut off" in host.stderr
    assert "moon failed" in host.stderr
    assert "mock refusal" in host.stderr
    assert endpoint.calls() == {"supervise": 4, "moon": 1, "sun": 1}

    # The turn that failed is due at once, so the model may be asked before it can finish.
    endpoint.script["supervise"] = [[*FINISH, YIELD]] * 3
    assert research().output() == "<write>\n"
    assert endpoint.calls() == {"supervise": mock.ANY, "moon": 2, "sun": 1, "write": 1}


def test_the_supervising_model_is_told_its_mistakes(research, endpoint):
    wrong = [YIELD, ("update_agent_graph", {"add_work": [reader("mars", "")]}), ("browse", {})]
    give_up = [("update_agent_graph", {"finish": {"reason": "no idea"}})]
    endpoint.script["supervise"] = ["Let me think.", wrong, give_up]
    host = research()
    assert host.wait() == 1
    assert "The model gave up: no idea" in host.stderr
    told = tool_results(endpoint.requests["supervise"][-1])
    for text, part in zip(
        told, ["nothing would wake you", "moon.txt", "no such tool"], strict=True
    ):
        assert part in text


def test_there_is_no_default_endpoint_or_model(start_python):
    host = start_python(EXAMPLE, "Tides?", "missing.txt")
    assert host.wait() == 2
    assert "required: --base-url, --model" in host.stderr


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "0.5"}, 0.5),
        ({"retry-after": "86400"}, 120),
        ({"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"retry-after-ms": "soon", "retry-after": "2"}, 2),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 30),
        ({"retry-after": "Sunday, 06-Nov-94 08:49:37 GMT"}, 30),
        ({"retry-after": "Sun Nov  6 08:49:37 1994"}, 30),
        ({"retry-after": "Sat, 05 Nov 1994 08:49:37 GMT"}, 0),
        ({"retry-after": "Mon, 07 Nov 1994 08:49:37 GMT"}, 120),
        ({"retry-after": "-1"}, None),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "soon"}, None),
        ({}, None),
    ],
)
def test_every_form_of_retry_after_is_read(example, headers, seconds):
    with mock.patch("time.time", return_value=784111777 - 30):
        assert example["requested_wait"](headers) == seconds


@pytest.mark.parametrize(
    ("body", "explanation"),
    [
        ({"error": {"message": "out of memory"}}, "sent no answer, but this: .*out of memory"),
        ({"choices": []}, "sent no answer"),
        ("", r"is empty \(finish reason: stop\)"),
        ({"choices": [{"message": {"refusal": "not that"}}]}, "the model refused: not that"),
    ],
)
def test_a_reply_with_no_answer_is_explained(example, chat, body, explanation):
    chat.play(body)
    options = Namespace(base_url=chat.url, model="mock", max_tokens=9, timeout=PATIENCE)
    with pytest.raises(Exception, match=explanation):
        example["Model"](options).ask(mock.Mock(idempotency_key="key"), "Hello")
