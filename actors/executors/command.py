"""An agent that runs a program, in a process group that cannot outlive the attempt or the host."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, cast

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.limits import MAX_VALUE_BYTES, invalid
from .errors import Fatal
from .run import Run

_STDERR_TAIL_BYTES = 4000
_POLL_SECONDS = 0.05
# Killed orphans stay in their group until init reaps them, which some containers never do.
_REAPING_SECONDS = 0.5

# Its stdin closes when the host dies, unless a fork of the host holds the pipe: so it also watches
# its parent. It blocks signals because a program may signal its own group.
_GUARDIAN = f"""
import os, select, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
os.write(1, b".")
groups = [0]
while os.getppid() == int(sys.argv[1]):
    if select.select([0], [], [], {_POLL_SECONDS})[0]:
        if not (told := os.read(0, 32)):
            break
        groups.insert(0, int(told))
for group in groups:
    try:
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass
"""


def command(
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str | None] | None = None,
) -> Callable[[Run], str]:
    """An agent that runs `argv` without a shell, with the prompt on stdin, and returns stdout.

    `env` is laid over the host's environment, and None removes a variable. The program also gets
    GRAPHFOLD_GRAPH_ID, GRAPHFOLD_WORK_ID, GRAPHFOLD_RUN_ID and GRAPHFOLD_ATTEMPT.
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
        # Unlike pipes, files never fill up, and need no end from a child that inherited them.
        with (
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
        ):
            stdin.write(run.prompt.encode())
            stdin.seek(0)
            with contextlib.closing(_Guardian()) as guardian:
                program = self._start(run, guardian.group, stdin, stdout, stderr)
                guardian.guard(program)
                status = self._wait(program, run)
            if status != 0:
                raise GraphError("command_failed", self._describe_failure(status, stderr))
            if (size := stdout.seek(0, os.SEEK_END)) > MAX_VALUE_BYTES:
                raise Fatal(
                    f"{self.argv[0]!r} printed {size:,} bytes, over the limit of "
                    f"{MAX_VALUE_BYTES:,}. Have it write a file and print the path."
                )
            return _text_from(stdout, 0)

    def _start(
        self, run: Run, group: int, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        env = {
            **os.environ,
            **self.env,
            "GRAPHFOLD_GRAPH_ID": run.graph_id,
            "GRAPHFOLD_WORK_ID": run.work_id,
            "GRAPHFOLD_RUN_ID": run.run_id,
            "GRAPHFOLD_ATTEMPT": str(run.attempt),
        }
        try:
            return subprocess.Popen(
                self.argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=self.cwd,
                env={name: value for name, value in env.items() if value is not None},
                process_group=group,
            )
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise Fatal(
                f"cannot start {self.argv[0]!r}: {error.strerror}: {error.filename!r}. "
                "Check the program's name, PATH and cwd, then call graph.retry."
            ) from None

    def _wait(self, program: subprocess.Popen[bytes], run: Run) -> int:
        while not run.cancelled.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return program.wait(_POLL_SECONDS)
        raise GraphError("command_cancelled", f"{self.argv[0]!r} was killed: its run was stopped.")

    def _describe_failure(self, status: int, stderr: IO[bytes]) -> str:
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        start = max(stderr.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES, 0)
        tail = ("…" if start else "") + _text_from(stderr, start).strip()
        return f"{self.argv[0]!r} {ending}" + (f": {tail}" if tail else ", with nothing on stderr")

    def __repr__(self) -> str:
        """Leaves out `env`, which often holds keys."""
        return f"command({list(self.argv)!r})"


class _Guardian:
    """Leads a new process group, whose members are killed on `close` or when this process ends."""

    def __init__(self) -> None:
        leader = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARDIAN, str(os.getpid())],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )
        self.group = leader.pid
        self._pipe = cast("IO[bytes]", leader.stdin)
        self._processes = [leader]
        with cast("IO[bytes]", leader.stdout) as greeting:
            if not greeting.read(1):
                self.close()
                raise GraphError(
                    "command_failed",
                    f"{sys.executable!r} did not start. command() needs it to guard the program.",
                )

    def guard(self, program: subprocess.Popen[bytes]) -> None:
        """Some programs, such as `timeout`, move to a group of their own. That one dies too."""
        self._processes.insert(0, program)
        with contextlib.suppress(BrokenPipeError):  # The program has already killed its group.
            self._pipe.write(b"%d" % program.pid)

    def close(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes:
            process.kill()
            process.wait()
        self._pipe.close()
        for process in self._processes:
            _wait_until_empty(process.pid)


def _wait_until_empty(group: int) -> None:
    deadline = time.monotonic() + _REAPING_SECONDS
    with contextlib.suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.killpg(group, 0)
            time.sleep(0.005)


def _text_from(file: IO[bytes], start: int) -> str:
    file.seek(start)
    return file.read().decode(errors="backslashreplace")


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
    return text
