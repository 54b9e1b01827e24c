"""The disks that a power cut could leave, built from what disk_recorder.c recorded.

Only what was synced is sure. Any other write may be lost, kept, kept out of order, or torn between
its sectors, and any change to a directory may be lost until that directory is synced.
"""

import struct
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

SECTOR = 512
_HEAD = struct.Struct("4q")


class Record(NamedTuple):
    kind: str
    inode: int
    number: int
    data: bytes


def read_trace(path):
    trace, at, records = Path(path).read_bytes(), 0, []
    while at < len(trace):
        kind, inode, number, size = _HEAD.unpack_from(trace, at)
        at += _HEAD.size + size
        records.append(Record(chr(kind), inode, number, trace[at - size : at]))
    return records


class File:
    def __init__(self):
        self.durable, self.pending = bytearray(), []

    def sync(self):
        self.durable, self.pending = self.content(self.pending), []

    def content(self, writes):
        content = self.durable.copy()
        for offset, data in writes:
            content.extend(bytes(max(0, offset - len(content))))
            if data is None:
                del content[offset:]
            else:
                content[offset : offset + len(data)] = data
        return content


class Directory:
    def __init__(self):
        self.durable, self.pending = {}, []

    def sync(self):
        self.durable, self.pending = self.content(self.pending), []

    def content(self, changes):
        return {name: node for name, node in (self.durable | dict(changes)).items() if node}


class Disk:
    """What lies under one directory, which was empty when the recording began."""

    def __init__(self, root_inode):
        self.root = Directory()
        self._nodes = {root_inode: self.root}

    def apply(self, record):
        kind, inode, number, data = record
        if kind in "fm":
            self._nodes[inode] = File() if kind == "f" else Directory()
        node = self._nodes.get(inode)
        if kind in "fmlu":
            if parent := self._nodes.get(number):
                parent.pending.append((data.decode(), None if kind == "u" else node))
        elif node is None:
            return
        elif kind == "s":
            node.sync()
        elif kind == "d":
            node.durable = node.content([(number, data)])
        else:
            node.pending.append((number, data if kind == "w" else None))

    def write_image(self, target, survivors, directory=None):
        """`survivors` picks what is left of a list of unsynced writes or directory changes."""
        directory = directory or self.root
        target.mkdir()
        for name, node in directory.content(survivors(directory.pending, False)).items():
            if isinstance(node, Directory):
                self.write_image(target / name, survivors, node)
            else:
                (target / name).write_bytes(node.content(survivors(node.pending, True)))


def all_of_it(pending, is_file):
    """What a killed process leaves."""
    return pending


def power_cut(seeded):
    def survivors(pending, is_file):
        share = seeded.choice([0, 0.2, 0.5, 0.9, 1])
        if is_file and seeded.random() < 0.5:
            pending = [piece for write in pending for piece in _sectors(*write)]
        kept = [each for each in pending if seeded.random() < share]
        if is_file:
            seeded.shuffle(kept)
        return kept

    return survivors


def _sectors(offset, data):
    if data is None:
        return [(offset, None)]
    cuts = [0, *range(-offset % SECTOR or SECTOR, len(data), SECTOR), len(data)]
    return [(offset + start, data[start:end]) for start, end in pairwise(cuts)]
