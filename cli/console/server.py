"""Who may ask the console for what."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from os import O_RDONLY
from string import Template

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from ...actors.backend import Backend
from ...actors.runtime.sockets import dial
from ...actors.store.opening import opening_lock
from ...eventlog import EventLog, GraphError
from ...eventlog.payloads import digest
from ...eventlog.storage.locks import LockedFile
from ..report.page import asset, csp_hash, report_script
from ..writing import author_of
from . import actions, screens

MAX_BODY_BYTES = 1 << 20
_SCRIPTS = "parts forms dialog inbox overview runs run app"


def serve(listener: socket.socket, log: EventLog, backend: Backend | None) -> None:
    """With no `backend`, it only reads."""
    console = Console(log, backend, listener.getsockname()[1])
    route = Route("/{path:path}", console.respond, methods=["GET", "POST"])
    app = Starlette(routes=[route], max_body_size=MAX_BODY_BYTES)
    threading.Thread(target=console.watch_host, daemon=True).start()
    print(f"http://{console.hosts[0]}/?token={console.token}", flush=True)
    # An access log would hold the token.
    config = uvicorn.Config(
        app, log_level="error", ws="none", lifespan="off", timeout_graceful_shutdown=2
    )
    uvicorn.Server(config).run([listener])


class Console:
    def __init__(self, log: EventLog, backend: Backend | None, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self.hosts = f"127.0.0.1:{port}", f"localhost:{port}"
        self._log, self._backend, self._host = log, backend, "unknown"
        # A browser shows a cookie to every port of a host, so it opens only the empty page.
        self._cookie = f"graphfold-{port}", secrets.token_urlsafe(24)
        style = asset("report.css") + asset("console.css", "console")
        script = report_script() + "".join(asset(f"{n}.js", "console") for n in _SCRIPTS.split())
        template = Template(asset("page.html", "console"))
        self._page = template.substitute(style=style, script=script, report=asset("report.html"))
        self._headers = {
            "Content-Security-Policy": (
                f"default-src 'none'; script-src '{csp_hash(script)}'; img-src data:; "
                f"style-src '{csp_hash(style)}'; connect-src 'self'; base-uri 'none'; "
                "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
            ),
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
        }

    async def respond(self, request: Request) -> Response:
        headers, (folder, _, name) = request.headers, request.path_params["path"].partition("/")
        own = f"http://{headers.get('host')}"
        if headers.get("host") not in self.hosts or headers.get("origin", own) != own:
            return self._refusal(403, f"The console answers only its own page, at {self.hosts[0]}.")
        has_cookie = _is_same(request.cookies.get(self._cookie[0]), self._cookie[1])
        if folder != "api" and (
            has_cookie or _is_same(request.query_params.get("token"), self.token)
        ):
            page = HTMLResponse(self._page, headers=self._headers)
            page.set_cookie(*self._cookie, httponly=True)
            return page
        if not _is_same(headers.get("authorization"), f"Bearer {self.token}"):
            return self._refusal(401, "Open the link that `graphfold ui` printed when it started.")
        if request.method == "GET" and name in screens.SCREENS:
            return await run_in_threadpool(self._answer, partial(self._show, name, request))
        if request.method != "POST" or name not in actions.ROUTES:
            return self._refusal(404, "The console has no such address.")
        if self._backend is None:
            return self._refusal(403, "This console is read-only.")
        act = partial(actions.ROUTES[name], self._backend, await request.body())
        return await run_in_threadpool(self._answer, act)

    def watch_host(self) -> None:
        """Under the opening lock, for which a host that starts at this instant waits."""
        path = self._log.path
        while True:
            host = "unknown"
            with suppress(OSError):
                if (peer := dial(path)) is None:
                    with opening_lock(path), closing(LockedFile(path, O_RDONLY)) as directory:
                        host = "none" if directory.lock(shared=True) else "unshared"
                if peer := peer or dial(path):
                    host = "shared"
                    peer.close()
            self._host = host
            time.sleep(0.5)

    def _show(self, name: str, request: Request) -> object:
        """A page that has this version already gets no `view`."""
        log, query, position = self._log, request.query_params, self._log.position
        view = msgspec.json.encode(screens.SCREENS[name](log, query))
        version = digest(view).hex()[:16]
        return {
            "log": log.path.name,
            "position": position,
            "host": self._host,
            "readOnly": self._backend is None,
            "login": author_of(None),
            "needs": screens.needs(log),
            "version": version,
            "view": None if version == query.get("have") else msgspec.Raw(view),
        }

    def _answer(self, work: Callable[[], object]) -> Response:
        try:
            return Response(msgspec.json.encode(work()), 200, self._headers, "application/json")
        except GraphError as refusal:
            return self._refusal(409, refusal.message)
        except (msgspec.DecodeError, UnicodeError) as error:
            return self._refusal(400, f"The request makes no sense: {error}.")

    def _refusal(self, status: int, message: str) -> Response:
        return Response(message.encode(errors="replace"), status, self._headers, "text/plain")


def _is_same(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(), secret.encode())
