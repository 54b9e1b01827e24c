"""The Unix socket in a log's directory, on which its leader listens."""

import contextlib
import os
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator
from multiprocessing.connection import wait
from pathlib import Path
from typing import TypeVar

import msgspec

from ...eventlog.storage.locks import DATA_FILE, copy_access, file_id
from ...eventlog.values.parts import brief
from .workers import Workers

T = TypeVar("T")

SOCKET_FILE = "leader.sock"
# Windows has none.
HAS_SOCKETS = hasattr(socket, "AF_UNIX")
# `sun_path` has 104 bytes on macOS and 108 on Linux, with the closing zero.
_MAX_PATH_BYTES = 103
_LENGTH_BYTES = 4
_PIECE_BYTES = 1 << 14

_descriptors = weakref.WeakSet[socket.socket]()


class Garbled(Exception):
    """What arrived is no message of the expected kind."""


class NoMemory(Exception):
    """The message of that `number` did not fit in memory. The next one can be read."""

    def __init__(self, start: bytes, size: int) -> None:
        # Past the array's head, an integer says how many more bytes it has.
        marker, *rest = start[1:]
        self.number = marker if marker < 0x80 else int.from_bytes(rest[: 1 << (marker & 3)])
        self.size = size


def _close_in_child() -> None:
    """Otherwise a leader that has forked would still seem to be there after its death."""
    for each in list(_descriptors):
        each.close()


if HAS_SOCKETS:
    os.register_at_fork(after_in_child=_close_in_child)


class Peer:
    """One connection. One thread receives and closes, and any may send or hang up."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = socket.socket(fileno=connected.detach())
        self._socket.setblocking(True)  # The host may have set a default timeout.
        _descriptors.add(self._socket)
        # So that a peer which does not read holds up nobody else.
        self._sender = Workers("send", limit=1)
        # Each keeps the descriptor from being closed, and its number reused, while it is in use.
        self._sending = threading.Lock()
        self._hanging_up = threading.Lock()

    def receive(self, kind: type[T], limit: int) -> T:
        """Raises EOFError or OSError at the end, `Garbled` and `NoMemory`."""
        size = int.from_bytes(self._fill(bytearray(_LENGTH_BYTES)))
        if size > limit:
            raise Garbled(f"it has {size:,} bytes, over the limit of {limit:,}")
        start = self._fill(bytearray(min(size, _PIECE_BYTES)))
        left = size - len(start)
        try:
            packed = bytearray(size)
            packed[: len(start)] = start
            self._fill(packed, len(start))
            left = 0
            return msgspec.msgpack.decode(packed, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Garbled(brief(str(error))) from None
        except MemoryError:
            packed = None
        while left:
            left -= len(self._fill(bytearray(min(left, _PIECE_BYTES))))
        raise NoMemory(bytes(start), size)

    def send_now(self, packed: bytearray) -> None:
        length = len(packed).to_bytes(_LENGTH_BYTES)
        try:
            with self._sending:
                for part in [length + packed] if len(packed) < _PIECE_BYTES else [length, packed]:
                    self._socket.sendall(part)
        except OSError:
            self.hang_up()

    def send(self, packed: bytearray) -> None:
        self.on_sender(lambda: self.send_now(packed))

    def on_sender(self, job: Callable[[], object]) -> None:
        if self._socket.fileno() >= 0:
            self._sender.submit(job)

    def hang_up(self) -> None:
        """Ends whatever is blocked on either side."""
        with self._hanging_up, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending, self._hanging_up:
            self._socket.close()
        self._sender.close()

    def _fill(self, buffer: bytearray, done: int = 0) -> bytearray:
        with memoryview(buffer) as view:
            while done < len(buffer):
                if not (count := self._socket.recv_into(view[done:])):
                    raise EOFError
                done += count
        return buffer


def dial(directory: Path) -> Peer | None:
    """None if no leader listens."""
    if not HAS_SOCKETS or not (directory / SOCKET_FILE).exists():
        return None
    with socket.socket(socket.AF_UNIX) as client, _address(directory) as address:
        client.setblocking(True)
        try:
            client.connect(address)
        except (ConnectionError, FileNotFoundError):
            return None
        return Peer(client)


class ServerSocket:
    """Only the log's writer may make one, under the opening lock."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / SOCKET_FILE
        self._path.unlink(missing_ok=True)  # A killed leader's.
        with contextlib.ExitStack() as undo:
            self._socket = undo.enter_context(socket.socket(socket.AF_UNIX))
            _descriptors.add(self._socket)
            with _address(directory) as address:
                self._socket.bind(address)
            # Connecting takes the right to write to the socket, and nobody can before `listen`.
            self._path.chmod(0o600)
            copy_access(directory / DATA_FILE, self._path)
            self._socket.listen(socket.SOMAXCONN)
            self._socket.setblocking(False)
            self._id = file_id(self._path)
            self._stopped, self._stopper = map(undo.enter_context, socket.socketpair())
            self._sockets = undo.pop_all()

    def accept(self) -> Peer | None:
        """None once `stop` was called."""
        if self._stopped in wait([self._socket, self._stopped]):
            return None
        return Peer(self._socket.accept()[0])

    def stop(self) -> None:
        self._stopper.send(b"\0")

    def remove(self) -> None:
        """Under the opening lock, as the path may be the next leader's by now."""
        if file_id(self._path) == self._id:
            self._path.unlink()

    def close(self) -> None:
        self._sockets.close()


@contextlib.contextmanager
def _address(directory: Path) -> Generator[str]:
    """The socket's path or, if that is too long, a way to it through a private link."""
    if len(os.fsencode(directory / SOCKET_FILE)) <= _MAX_PATH_BYTES:
        yield str(directory / SOCKET_FILE)
        return
    with tempfile.TemporaryDirectory(prefix="graphfold-", dir="/tmp") as private:
        link = Path(private, "log")
        link.symlink_to(directory)
        yield str(link / SOCKET_FILE)
