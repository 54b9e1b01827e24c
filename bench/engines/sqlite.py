"""The durability that every SQLite peer is held to: each commit is synced, as graphfold's is."""

import sqlite3
from pathlib import Path

from ..checks import expect

SYNCHRONOUS_FULL = 2


def connect_durably(file: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(file, check_same_thread=False, timeout=30)
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
    # macOS needs this to reach the disk as LMDB does; other systems ignore it.
    connection.execute("PRAGMA fullfsync=ON")
    return connection


def check_durable(connection: sqlite3.Connection) -> None:
    """Call after a run, since a peer may change the settings of a connection that it is given."""
    for pragma, expected in (("journal_mode", "wal"), ("synchronous", SYNCHRONOUS_FULL)):
        expect(f"SQLite {pragma}", connection.execute(f"PRAGMA {pragma}").fetchone()[0], expected)
