import json
import runpy
import threading
from argparse import Namespace
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from support import PATIENCE
from support.hosting import REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "research.py"
FILES = {"moon.txt": "The moon pulls.", "sun.txt": "The sun pulls less."}


class Endpoint(ThreadingHTTPServer):
    """A mock chat endpoint. `script` holds what to do, per role, before answering as usual."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = defaultdict(list)
        self.prompts = {}
        self.keys = defaultdict(list)
        self.hanging, self.released = threading.Event(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt = request["messages"][0]["content"]
        role = {"Question": "plan", "The moon": "moon", "The sun ": "sun"}.get(prompt[:8], "write")
        self.server.prompts[role] = prompt
        self.server.keys[role].append(self.headers["Idempotency-Key"])
        script = self.server.script[role]
        step = script.pop(0) if script else f"<{role}>"
        if step == "hang":
            self.server.hanging.set()
            self.server.released.wait(PATIENCE)
            return
        status = step if isinstance(step, int) else 200
        ending = "length" if str(step).endswith("…") else "stop"
        choices = [{"finish_reason": ending, "message": {"role": "assistant", "content": step}}]
        body = {"choices": choices} if status == 200 else {"error": {"message": "mock refusal"}}
        body = step if isinstance(step, dict) else body
        self.send_response(status)
        self.send_header("content-type", "application/json")
        if status == 429:
            self.send_header("retry-after", "0")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def research(start_python, endpoint, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    options = ["--base-url", f"http://127.0.0.1:{endpoint.server_port}/v1", "--model", "mock"]
    env = {"OPENAI_API_KEY": "", "no_proxy": "127.0.0.1"}
    return lambda: start_python(EXAMPLE, *options, "--concurrency", 1, "Tides?", *FILES, env=env)


def calls(endpoint):
    return {role: len(keys) for role, keys in endpoint.keys.items()}


def test_a_killed_run_repeats_only_the_call_that_was_cut_short(research, endpoint):
    endpoint.script["plan"] = ['Sure!\n```json\n{"moon.txt": "How hard?", "sun.txt": 7}\n```']
    endpoint.script["sun"] = ["hang"]
    endpoint.script["write"] = [429, "Both.\x1b[2J"]
    host = research()
    assert endpoint.hanging.wait(PATIENCE), host.stderr
    host.kill()

    for _ in range(2):
        assert research().output() == "Both.\\x1b[2J\n"
        assert calls(endpoint) == {"plan": 1, "moon": 1, "sun": 2, "write": 2}
    assert len(set(endpoint.keys["sun"])) == 1
    assert endpoint.prompts["moon"].endswith("How hard?")
    assert endpoint.prompts["sun"].endswith("Tides?")
    assert endpoint.prompts["write"].startswith("From moon.txt: <moon>\n\nFrom sun.txt: <sun>")


def test_a_refused_call_is_reported_and_the_next_run_tries_it_again(research, endpoint):
    endpoint.script["plan"] = ['{"moon.txt": {"name": "moon.txt"}, …']
    endpoint.script["moon"] = [401]
    host = research()
    assert host.wait() == 1
    assert "plan: the reply was cut off" in host.stderr
    assert "plan: no usable plan for moon.txt, sun.txt" in host.stderr
    assert "read-1 failed" in host.stderr
    assert "mock refusal" in host.stderr
    assert calls(endpoint) == {"plan": 1, "moon": 1, "sun": 1}

    assert research().output() == "<write>\n"
    assert calls(endpoint) == {"plan": 1, "moon": 2, "sun": 1, "write": 1}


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
def test_a_reply_with_no_answer_is_explained(example, endpoint, monkeypatch, body, explanation):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    endpoint.script["write"] = [body]
    url = f"http://127.0.0.1:{endpoint.server_port}/v1"
    model = example["Model"](Namespace(base_url=url, model="mock", max_tokens=9, timeout=PATIENCE))
    with pytest.raises(Exception, match=explanation):
        model.ask(mock.Mock(run_id="run"), "Hello")
