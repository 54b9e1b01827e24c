"""What a log's data.mdb says of itself, read without graphfold and without a map."""

import struct
from typing import NamedTuple

import lmdb.verify


class Header(NamedTuple):
    page_size: int
    free_table_depth: int
    free_table_overflow_pages: int
    last_page: int
    commit: int


_HEADER = struct.Struct("=40xI2xH16xQ64xQQ")


def header_of(path):
    with (path / "data.mdb").open("rb") as file:
        first = Header(*_HEADER.unpack(file.read(_HEADER.size)))
        file.seek(first.page_size)
        second = Header(*_HEADER.unpack(file.read(_HEADER.size)))
    return max(first, second, key=lambda each: each.commit)


def is_short(path):
    """Whether the file ends before its last page."""
    header = header_of(path)
    return (path / "data.mdb").stat().st_size < (header.last_page + 1) * header.page_size


def faults_in(path):
    """What py-lmdb's own verifier finds wrong. Nothing may write meanwhile."""
    try:
        return lmdb.verify.verify(str(path))
    except lmdb.verify.VerifyError as error:
        return [str(error)]
