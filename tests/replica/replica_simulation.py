"""Machines that share one faulty store, through the real protocol, in a seeded order.

Each process is a greenlet that gives way before and after every request. So it can stand still or
be killed anywhere, while others take over, take snapshots and delete.
"""

import itertools
import random
from collections import Counter
from hashlib import sha256

from greenlet import getcurrent, greenlet

from graphfold.eventlog import GraphError
from graphfold.eventlog.frames import GENESIS
from graphfold.eventlog.replica import objects, protocol
from graphfold.eventlog.replica.objects import DamagedReplica, Header, Rows, Snapshot

LEASE, TURNS, MACHINES = 20.0, 500, 3
ERASED = b"erased"


class Violation(AssertionError):
    pass


def require(holds, what):
    if not holds:
        raise Violation(what)


def key(position):
    return position.to_bytes(8)


class Log:
    """A frame is its hash, and the position whose payload it erases, if any."""

    def __init__(self):
        self.frames, self.payloads = [], []

    @property
    def tip(self):
        return len(self.frames), self.frames[-1][:32] if self.frames else GENESIS

    def add(self, rows):
        for (at, frame), (_, payload) in zip(rows.frames, rows.payloads, strict=True):
            require(at == key(len(self.frames) + 1), "a frame is out of its place")
            self.frames.append(frame)
            self.payloads.append(payload)
            if erased := int.from_bytes(frame[32:]):
                self.payloads[erased - 1] = ERASED

    def catch_up(self, bucket, last):
        snapshot = objects.read_snapshot(bucket, last)
        for rows, _ in objects.rows_since(bucket, last, snapshot, len(self.frames)):
            self.add(rows)


class World:
    """Also the store, as a process sees it."""

    name = "simulated"

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.faults = self.random.choice([0.0, 0.03, 0.1, 0.2])
        self.objects, self.late, self.seen = {}, [], Counter()
        self.acknowledged, self.directories, self.landed_at = {}, {}, {}
        self.now, self.newest_writer = 0.0, 0
        self._ids, self._scheduler = itertools.count(1), getcurrent()

    def create(self, name, data):
        self._request()
        fault = self.random.randrange(4) if self._is_faulty() else None
        if fault == 0:
            self.late.append((name, data))
            raise self._failure("lands late")
        if fault == 1:
            self.seen["conflict"] += 1
            return False
        is_new = self._land(name, data)
        self._give_way()
        if fault == 2:
            raise self._failure("reply lost")
        return is_new and fault != 3  # The client's own retry was refused.

    def get(self, names):
        for name in names:
            self._request()
            found = self.objects.get(name)
            self._give_way()
            yield found

    def sizes(self):
        self._request()
        found = {name: len(data) for name, data in self.objects.items()}
        self._give_way()
        return found

    def delete(self, names):
        for name in self.random.sample(names, len(names)):
            if self.random.random() < 0.2:
                self._request()
            self.objects.pop(name, None)

    def sleep(self, seconds):
        self.now += seconds
        self._give_way()

    def new_id(self):
        return next(self._ids).to_bytes(16)

    def run(self):
        chance, processes, frozen_until = self.random.random, {}, {}
        for turn in range(TURNS):
            machine = self.random.randrange(MACHINES + 1)
            process = processes.get(machine)
            if self.late and chance() < 0.05:
                self._land(*self.late.pop(self.random.randrange(len(self.late))))
            if not process:
                if chance() < 0.1 or not turn:
                    if chance() < 0.5:
                        self.directories.pop(machine, None)
                    process = processes[machine] = greenlet(self._live)
                    process.switch(machine)
            elif chance() < 0.015:
                self.seen["killed"] += 1
                process.throw()
            elif turn >= frozen_until.get(machine, 0):
                for _ in range(self.random.choice([1, 1, 4, 16])):
                    if process:
                        process.switch()
                if chance() < 0.06:
                    frozen_until[machine] = turn + self.random.randrange(200)
        for process in filter(None, processes.values()):
            process.throw()
        self._heal_and_check()
        return self.seen

    def _heal_and_check(self):
        self.faults = 0.0
        while self.late:
            self._land(*self.late.pop())
        heir = Writer(self, "heir")
        heir.take_snapshot(whole=True)
        restored = Log()
        restored.catch_up(self, objects.newest(self))
        require(vars(restored) == vars(heir.log), "a snapshot changed the log")
        kept = [data for data in self.objects.values() if len(data) != objects.FENCE_BYTES]
        require(len(kept) == len(heir.tenure.snapshot.parts) + 1, "old objects are left")

    def _live(self, machine):
        try:
            self._audit() if machine == MACHINES else Writer(self, machine).work()
        except GraphError as error:
            self.seen[error.reason] += 1

    def _audit(self):
        acknowledged, log = dict(self.acknowledged), Log()
        if last := objects.newest(self):
            log.catch_up(self, last)
            if log.tip == (last.position, last.head):
                self.require_all(acknowledged, log)
                self.seen["audited"] += 1

    def require_all(self, acknowledged, log):
        for position, frame in acknowledged.items():
            require(log.frames[position - 1 : position] == [frame], "an acknowledged write is lost")

    def _land(self, name, data):
        is_new = name not in self.objects
        if is_new:
            self.objects[name], self.landed_at[name] = data, self.now
        return is_new

    def _request(self):
        self._give_way()
        if self.random.random() < self.faults / 3:
            raise self._failure("request lost")

    def _give_way(self):
        self.now += 0.1
        if getcurrent() is not self._scheduler:
            self._scheduler.switch()

    def _is_faulty(self):
        return self.random.random() < 2 * self.faults

    def _failure(self, kind):
        self.seen[kind] += 1
        return GraphError("replica_unavailable", kind)


class Writer:
    def __init__(self, world, machine):
        self.world = world
        token, self.log = world.directories.setdefault(machine, (world.new_id(), Log()))
        own = Header(1, world.new_id(), token, world.new_id(), LEASE, 0, 0, GENESIS, 0)
        first = protocol.take_over(world, own, lambda last: None, world.sleep)
        self.number, acknowledged = first.number, dict(world.acknowledged)
        is_newest = first.number > world.newest_writer
        world.newest_writer = max(world.newest_writer, first.number)
        try:
            self.tenure = protocol.Tenure(world, first, lambda: world.now)
            log = Log()
            log.frames, log.payloads = self.log.frames[:], self.log.payloads[:]
            log.catch_up(world, first)
        except DamagedReplica:
            require(self.is_superseded(), "the replica is damaged")
            raise
        if is_newest and not self.is_superseded():
            require(log.tip == (first.position, first.head), "the catch-up ends elsewhere")
            world.require_all(acknowledged, log)
        elif log.tip != (first.position, first.head):
            raise DamagedReplica(world, "the chain is broken")
        vars(self.log).update(vars(log))
        if not first.snapshot:
            self.take_snapshot(whole=True)
        world.seen["took over"] += 1

    def is_superseded(self):
        found = objects.highest_number(dict.fromkeys(self.world.objects, 0))
        own = self.tenure.last.number if hasattr(self, "tenure") else self.number
        return found > own

    def work(self):
        actions = [self.write] * 6 + [self.erase, self.take_snapshot, self.take_snapshot]
        while self.world.random.random() > 0.03:
            try:
                self.world.random.choice([*actions, self.tenure.renew, self.tenure.sweep])()
            except DamagedReplica:
                require(self.is_superseded(), "the replica is damaged")
            except GraphError as error:
                if error.reason == "log_fenced":
                    raise
        self.tenure.renew(lease=0.0)

    def write(self, erased=0):
        world, (position, head) = self.world, self.log.tip
        text = b"<text %d>" % int.from_bytes(world.new_id())
        frame = sha256(head + text).digest() + key(erased)
        rows = Rows([(key(position + 1), frame)], [(key(position + 1), text)])
        was_fenced = world.newest_writer > self.number

        def commit():
            if world.random.random() < world.faults:
                raise GraphError("log_write_failed", "the disk is full")
            self.log.add(rows)

        self.tenure.append(rows, position + 1, frame[:32], commit)
        require(not was_fenced, "a writer that was fenced has acknowledged")
        require(world.acknowledged.setdefault(position + 1, frame) == frame, "history has forked")
        world.seen["acknowledged"] += 1

    def erase(self):
        world, payloads = self.world, self.log.payloads
        if payloads and (text := payloads[at := world.random.randrange(len(payloads))]) != ERASED:
            self.write(erased=at + 1)
            self.take_snapshot(whole=True)
            # A put that lands after the sweep is deleted by the next one.
            for name, data in world.objects.items():
                is_late = world.landed_at[name] >= self.swept_from
                require(is_late or text not in data, "erased text is left")
            world.seen["erased"] += 1

    def take_snapshot(self, whole=False):
        world, tenure, log = self.world, self.tenure, self.log
        last, earlier = tenure.last, Snapshot() if whole else tenure.snapshot
        draft = protocol.SnapshotDraft(world, earlier, last.number)
        for at in range(earlier.position + 1, last.position + 1):
            draft.add(Rows([(key(at), log.frames[at - 1])], [(key(at), log.payloads[at - 1])]), at)
        parts = draft.finish()
        if last.snapshot and world.random.random() < 0.3 and getcurrent().parent:
            self.write()
        tenure.commit_snapshot(Snapshot(last.number, last.position, parts))
        self.swept_from = world.now
        tenure.sweep()
        world.seen["snapshot"] += 1
