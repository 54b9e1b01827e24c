"""Agents that wait for a person in every way, and a console process to look at them."""

import http.client
import json
import threading
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import parse_qs, urlsplit

from support import PATIENCE

from graphfold.actors import Run, agent, step


@dataclass
class Address:
    city: str


@dataclass
class Decision:
    approved: bool
    order: int
    method: Literal["card", "voucher"]
    address: Address
    share: float = 0.5
    note: str | None = None
    tags: list[str] = field(default_factory=list)
    extra: dict[str, int] | None = None


class World:
    """What the agents do outside, and what a test changes there."""

    def __init__(self):
        self.effects, self.is_broken, self.is_edited = [], True, False
        self.may_go_on = threading.Event()

    def agents(self):
        @step(log_args=True)
        def look_up(order: str) -> str:
            self.effects.append("look_up")
            return f"found {order}"

        @agent
        def asking(run: Run, ask):
            return run.wait("reply", ask=ask)

        @agent
        def deciding(run: Run) -> Decision:
            return run.wait("decide", ask={"order": 2**63 + 1}, type=Decision)

        @agent
        def flaky(run: Run):
            look_up("A7")
            return run.step("ship", self.ship)

        @agent
        def paying(run: Run):
            return run.step("pay", self.ship, replay="confirm")

        @agent
        def edited(run: Run):
            if self.is_edited:
                run.step("email", self.effects.append, "email")
            run.step("draft", str)
            return run.wait("reply")

        @agent
        def spending(run: Run):
            run.wait("go")
            run.step("first", lambda: run.spend(usd=2) and None)
            return run.step("second", lambda: "done")

        @agent
        def talking(run: Run, turn: int = 1):
            message = run.receive()
            run.step("reply", self.stream, run, message)
            run.again(turn + 1)

        return [asking, deciding, flaky, paying, edited, spending, talking]

    def ship(self):
        self.effects.append("ship")
        if self.is_broken:
            raise ConnectionError("the carrier is down")
        return "shipped"

    def stream(self, run, message):
        run.emit("You said ", partial=True)
        assert self.may_go_on.wait(PATIENCE)
        run.emit(message, partial=True)


class ConsoleProcess:
    def __init__(self, process):
        self.process = process
        self.link = self.process.line()
        parts = urlsplit(self.link)
        self.port, self.token = parts.port, parse_qs(parts.query)["token"][0]

    def address(self, path):
        return f"http://127.0.0.1:{self.port}{path}{'&' if '?' in path else '?'}token={self.token}"

    def request(self, path, body=None, **headers):
        """The status and the text. A header of None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            connection.request(
                "GET" if body is None else "POST",
                path,
                json.dumps(body) if isinstance(body, dict) else body,
                {name.replace("_", "-"): text for name, text in headers.items() if text},
            )
            self.response = connection.getresponse()
            return self.response.status, self.response.read().decode()
        finally:
            connection.close()

    def view(self, path):
        status, text = self.request(f"/api/{path}")
        assert status == 200, text
        return json.loads(text)["view"]


def started(system, name, arg=None, *, id, labels=None):
    """Starts a run, and waits until it can go no further."""
    handle = system.start(name, arg, id=id, labels=labels)
    handle.graph.reconcile_and_wait(PATIENCE)
    return handle


def press(where, name):
    where.get_by_role("button", name=name, exact=True).click()


def confirm(page, by="ann", reason=""):
    """Goes through with the dialog, which closes once that is done."""
    dialog = page.locator("#dialog")
    dialog.get_by_label("Who").fill(by)
    dialog.get_by_label("Why").fill(reason)
    dialog.locator(".primary, .danger").click()
    dialog.wait_for(state="hidden")
