"""The one thing that outlives a crash. It keeps bytes, so nothing is shared with a dead host."""

from graphfold.eventlog.frames import GENESIS, HASH_BYTES, Frame, pack_frame, unpack_frame
from graphfold.eventlog.payloads import digest

from .violations import require


class MemoryLog:
    def __init__(self):
        self.position = 0
        self.head = GENESIS
        self.summaries = {}
        self._stored = {}
        self._payloads = {}
        self._holds = set()
        self._receipts = {}

    def append(self, segments, receipts):
        """Returns the frames as they read back."""
        frames = []
        for each in segments:
            require(each.position == self.position + 1, "log_order", "a gap at", each.position)
            stored = pack_frame(
                Frame(
                    self.head,
                    each.position,
                    each.graph_id,
                    each.prior,
                    each.time,
                    tuple(each.events),
                )
            )
            frames.append(unpack_frame(each.position, stored))
            self.head, self.position = stored[:HASH_BYTES], frames[-1].last_position
            self._stored.setdefault(each.graph_id, []).append((each.position, stored))
            self._payloads.update(each.payloads)
            self._holds.update(each.holds)
            self.summaries[each.graph_id] = each.summary
        self._receipts.update(receipts)
        return frames

    def frames(self, graph_id):
        return [unpack_frame(*row) for row in self._stored.get(graph_id, ())]

    def frame_pages(self, graph_id):
        return [self.frames(graph_id)] if graph_id in self._stored else []

    def payload(self, position, expected):
        if expected is None:
            return None
        payload = self._payloads.get(position)
        is_intact = payload is not None and digest(payload) == expected
        require(is_intact, "content_is_stored", "no such payload at", position)
        return payload

    def is_held(self, hold):
        return hold in self._holds

    def receipt(self, key):
        return self._receipts.get(key)
