"""An agent that runs a program, in a process group that cannot outlive the attempt or the host."""

import contextlib
import errno
import marshal
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, cast

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.limits import MAX_VALUE_BYTES, invalid
from ..run.errors import Fatal
from ..run.run import Run

_STDERR_TAIL_BYTES = 4000
# As much as a pipe can be made to hold, so that one read empties it.
_READ_BYTES = 1024 * 1024
_POLL_SECONDS = 0.05
# How long a program's children may go on writing to its output after it has exited.
_LINGER_SECONDS = 0.25
# Killed orphans stay in their group until init reaps them, which some containers never do.
_REAPING_SECONDS = 0.5
_NO_RETRY_CURES = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM)
_GUARDIAN = Path(__file__).with_name("command_guardian.py")


class _FileName(str):
    """Text that came from a path, and so is in the file system's encoding."""


def command(
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str | None] | None = None,
) -> Callable[[Run], str]:
    """An agent that runs `argv` without a shell, with the prompt on stdin, and returns stdout.

    `env` is laid over the host's environment, and None removes a variable. The program also gets
    GRAPHFOLD_GRAPH_ID, GRAPHFOLD_WORK_ID, GRAPHFOLD_RUN_ID, GRAPHFOLD_ATTEMPT and
    GRAPHFOLD_IDEMPOTENCY_KEY. Text goes both ways as UTF-8, whatever the locale.
    """
    return _Command(
        _check_argv(argv),
        None if cwd is None else _check_text(cwd, "the command's cwd"),
        _check_env({} if env is None else env),
    )


class _Command(msgspec.Struct, frozen=True):
    argv: tuple[str, ...]
    cwd: str | None
    env: dict[str, str | None]

    def __call__(self, run: Run) -> str:
        name = self.argv[0]
        cwd = None if self.cwd is None else os.fsencode(self.cwd)
        order = [*map(_encode, self.argv)], cwd, self._environment(run), run.prompt.encode()
        with contextlib.closing(_Program()) as program:
            try:
                program.start(marshal.dumps(order), name, self.cwd)
            except OSError as error:
                if error.errno not in _NO_RETRY_CURES:
                    raise
                raise Fatal(
                    f"cannot start {name!r}: {error.strerror}: {error.filename!r}. "
                    "Check the program's name, PATH and cwd, then call graph.retry."
                ) from None
            status = program.wait(run.cancelled.is_set)
        if status is None:
            raise GraphError("command_cancelled", f"{name!r} was killed: its run was stopped.")
        if status != 0:
            raise GraphError("command_failed", f"{name!r} {_describe(status, program.stderr)}")
        if program.stdout.size > MAX_VALUE_BYTES:
            raise Fatal(
                f"{name!r} printed {program.stdout.size:,} bytes, over the limit of "
                f"{MAX_VALUE_BYTES:,}. Have it write a file and print the path."
            )
        return program.stdout.text()

    def _environment(self, run: Run) -> dict[bytes, bytes]:
        added = {
            **self.env,
            "GRAPHFOLD_GRAPH_ID": run.graph_id,
            "GRAPHFOLD_WORK_ID": run.work_id,
            "GRAPHFOLD_RUN_ID": run.run_id,
            "GRAPHFOLD_ATTEMPT": str(run.attempt),
            "GRAPHFOLD_IDEMPOTENCY_KEY": run.idempotency_key,
        }
        env = dict(os.environb)
        for name, value in added.items():
            if value is None:
                env.pop(_encode(name), None)
            else:
                env[_encode(name)] = _encode(value)
        return env

    def __repr__(self) -> str:
        """Leaves out `env`, which often holds keys."""
        return f"command({list(self.argv)!r})"


class _Tail:
    """The last bytes that came down a pipe, and how many came in all."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self.kept = bytearray()
        self._limit = limit

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self.kept += data
        del self.kept[: -self._limit]

    def text(self) -> str:
        return self.kept.decode(errors="backslashreplace")


class _Program:
    """A guardian process and the program under it. `close` kills them, with their children."""

    def __init__(self) -> None:
        self.stdout = _Tail(MAX_VALUE_BYTES)
        self.stderr = _Tail(_STDERR_TAIL_BYTES)
        reading, writing = os.pipe()
        with contextlib.ExitStack() as undo, open(writing, "wb"):
            self._reports = undo.enter_context(open(reading, "rb", buffering=0))
            self._guardian = subprocess.Popen(
                [sys.executable, "-I", "-S", _GUARDIAN, str(os.getpid()), str(writing)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[writing],
                process_group=0,
            )
            undo.pop_all()
        self._groups = [self._guardian.pid]

    def start(self, order: bytes, name: str, cwd: str | None) -> None:
        orders = cast("IO[bytes]", self._guardian.stdin)
        with contextlib.suppress(BrokenPipeError):
            orders.write(order)
            orders.flush()
        if not (line := self._reports.readline()):
            raise GraphError(
                "command_failed",
                f"{sys.executable!r} did not start, or was killed. "
                f"command() needs it to guard {name!r}.",
            )
        pid, is_about_cwd = map(int, line.split())
        if pid <= 0:
            raise OSError(-pid, os.strerror(-pid), str(cwd) if is_about_cwd else name)
        # Some programs, such as `timeout`, move to a group of their own. That one dies too.
        self._groups.insert(0, pid)

    def wait(self, is_cancelled: Callable[[], bool]) -> int | None:
        """Collect the output. Gives the exit status, or None if the run was stopped first."""
        status, deadline = None, None
        with selectors.DefaultSelector() as pipes:
            pipes.register(self._reports, selectors.EVENT_READ)
            for pipe, tail in (
                (self._guardian.stdout, self.stdout),
                (self._guardian.stderr, self.stderr),
            ):
                pipes.register(cast("IO[bytes]", pipe), selectors.EVENT_READ, tail)
            while pipes.get_map() and not is_cancelled():
                is_last_look = deadline is not None and time.monotonic() > deadline
                for key, _ in pipes.select(_POLL_SECONDS):
                    if key.data is None:
                        # Nothing comes if the program killed its whole group, guardian and all.
                        status = int(self._reports.readline() or -signal.SIGKILL)
                        deadline = time.monotonic() + _LINGER_SECONDS
                        pipes.unregister(key.fileobj)
                    elif data := os.read(key.fd, _READ_BYTES):
                        key.data.add(data)
                    else:
                        pipes.unregister(key.fileobj)
                if is_last_look:
                    break
        return None if is_cancelled() else status

    def close(self) -> None:
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
        # Leaving the guardian closes its pipes and reaps it.
        with contextlib.suppress(BrokenPipeError), self._reports, self._guardian:
            pass
        for group in self._groups:
            _wait_until_empty(group)


def _describe(status: int, stderr: _Tail) -> str:
    ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
    tail = ("…" if stderr.size > _STDERR_TAIL_BYTES else "") + stderr.text().strip()
    return ending + (f": {tail}" if tail else ", with nothing on stderr")


def _encode(text: str) -> bytes:
    return os.fsencode(text) if type(text) is _FileName else text.encode(errors="surrogateescape")


def _wait_until_empty(group: int) -> None:
    deadline = time.monotonic() + _REAPING_SECONDS
    with contextlib.suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.killpg(group, 0)
            time.sleep(0.005)


def _check_argv(argv: object) -> tuple[str, ...]:
    if not isinstance(argv, list | tuple) or not argv:
        wanted = "a list of the program and its arguments, since no shell splits it"
        raise invalid("the command", cast("object", argv), wanted)
    parts = cast("Sequence[object]", argv)
    return tuple(_check_text(part, "a part of the command") for part in parts)


def _check_env(env: object) -> dict[str, str | None]:
    if not isinstance(env, Mapping):
        raise invalid("the command's env", env, "a dict of names and strings")
    checked: dict[str, str | None] = {}
    for name, value in cast("Mapping[object, object]", env).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise invalid("a name in the command's env", name, "a string without = or NUL")
        checked[name] = None if value is None else _check_text(value, f"env[{name!r}]")
    return checked


def _check_text(value: object, what: str) -> str:
    text = os.fspath(cast("os.PathLike[str]", value)) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise invalid(what, text, "a string or a path, without NUL")
    return _FileName(text) if isinstance(value, os.PathLike) else str.__str__(text)
