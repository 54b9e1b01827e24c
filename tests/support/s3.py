"""A real S3 server on loopback, behind a layer that counts, delays and breaks its requests."""

import logging
import threading
import time
import urllib.request
from collections import Counter

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

KEY_ID, SECRET_KEY, TOKEN = "AKIADUMMYKEYID", "dummy-secret-key", "dummy-session-token"


class S3Server:
    """`fault(request, serve)` may answer in the server's place."""

    def __init__(self, put_seconds=0.0):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.fault, self.requests = None, Counter()
        self._app, self._put_seconds = create_backend_app("s3"), put_seconds
        # moto looks for the key and then stores it, which S3 does as one.
        self._one_at_a_time = threading.Lock()
        self._server = make_server("127.0.0.1", 0, Request.application(self._answer), threaded=True)
        self._endpoint = f"http://127.0.0.1:{self._server.port}"
        # With these, a client asks nobody else for anything.
        self.environment = {
            "AWS_ENDPOINT": self._endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": TOKEN,
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{self._endpoint}/logs", method="PUT")).close()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        def serve():
            with self._one_at_a_time:
                return Response.from_app(self._app, request.environ, buffered=True)

        self.requests[request.method] += 1
        if request.method == "PUT":
            time.sleep(self._put_seconds)
        return self.fault(request, serve) if self.fault else serve()


def error(status, code, more=""):
    return Response(f"<Error><Code>{code}</Code>{more}</Error>", status)
