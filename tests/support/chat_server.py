"""A scripted chat-completions endpoint on loopback, with tool calls and streaming."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 10, 2


class ChatServer(ThreadingHTTPServer):
    """`reply(request)` gives a text, a list of (tool, arguments), a status, or a whole body.

    If it gives None, the connection is dropped.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.reply = lambda request: "hello"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def play(self, *replies):
        """Answers each turn of a conversation with the reply in that place."""
        self.reply = lambda request: replies[turn_of(request)]


def turn_of(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


def tool_results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request["headers"] = self.headers
        self.server.requests.append(request)
        reply = self.server.reply(request)
        if isinstance(reply, int):
            self._send(reply, json.dumps({"error": {"message": "mock refusal"}}))
        elif isinstance(reply, dict) and request.get("stream") and "output" in reply:
            event = {"type": "response.completed", "response": reply, "sequence_number": 0}
            self._send(200, f"data: {json.dumps(event)}\n\n", "text/event-stream")
        elif isinstance(reply, dict):
            self._send(200, json.dumps(reply))
        elif reply is not None:
            self._complete(request, reply)

    def _complete(self, request, reply):
        head = {"id": "reply", "created": 1, "model": request["model"]}
        usage = {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        if isinstance(reply, str):
            message, ending = {"content": reply}, "length" if reply.endswith("…") else "stop"
            deltas = [{"content": line} for line in reply.splitlines(keepends=True)]
        else:
            calls = [
                {
                    "index": index,
                    "id": f"call_{turn_of(request)}_{index}",
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for index, (name, arguments) in enumerate(reply)
            ]
            message, ending = {"tool_calls": calls}, "tool_calls"
            deltas = [message]
        if not request.get("stream"):
            choice = {
                "index": 0,
                "finish_reason": ending,
                "message": {"role": "assistant", **message},
            }
            body = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
            return self._send(200, json.dumps(body))
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": ending}]})
        chunks.append({"choices": [], "usage": usage})
        lines = [json.dumps({**head, "object": "chat.completion.chunk", **each}) for each in chunks]
        text = "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])
        return self._send(200, text, "text/event-stream")

    def _send(self, status, text, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        if status == 429:
            self.send_header("retry-after", "0")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass
