"""Waking those who watch a graph."""

import threading

from ...eventlog.frames import Frame
from .replies import Replies, Reply


class CommitNotifier:
    """Tells subscribers that a graph has more events, and nothing else."""

    def __init__(self, replies: Replies) -> None:
        self.replies = replies
        self._lock = threading.Lock()
        self._watchers: dict[str, set[Reply]] = {}

    def watch(self, graph_id: str) -> Reply:
        reply = self.replies.new()
        with self._lock:
            self._watchers.setdefault(graph_id, set()).add(reply)
        return reply

    def unwatch(self, graph_id: str, reply: Reply) -> None:
        with self._lock:
            watchers = self._watchers.get(graph_id, set())
            watchers.discard(reply)
            if not watchers:
                self._watchers.pop(graph_id, None)
        self.replies.settle(reply, None)

    def publish(self, frames: list[Frame]) -> None:
        if self._watchers:
            with self._lock:
                woken = [r for frame in frames for r in self._watchers.pop(frame.graph_id, ())]
            for reply in woken:
                self.replies.settle(reply, None)
