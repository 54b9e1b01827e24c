"""Joining the pieces of text that a step streams, since an event for each token is costly."""

import threading
from collections.abc import Callable

from ..runtime.timers import call_later

# With its commit, a token is then seen within 50 ms.
HOLD_SECONDS = 0.04
_MOST_HELD_BYTES = 16 * 1024


class HeldText:
    """The text of one try. After a piece has gone out, those that follow wait a moment for more."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._held = bytearray()
        self._is_holding = False

    def takes(self, text: bytes) -> bool:
        """If not, the caller sends it, after all that was held."""
        with self._lock:
            if not self._is_holding:
                self._is_holding = True
                call_later(HOLD_SECONDS, self._on_time)
            elif len(self._held) + len(text) <= _MOST_HELD_BYTES:
                self._held += text
                return True
            return False

    def flush(self) -> None:
        with self._lock:
            self._flush()

    def _on_time(self) -> None:
        with self._lock:
            self._is_holding = bool(self._held)
            if self._is_holding:
                call_later(HOLD_SECONDS, self._on_time)
            self._flush()

    def _flush(self) -> None:
        if self._held:
            self._send(self._held.decode())
            self._held.clear()
