"""Surviving a crash inside LMDB.

LMDB trusts the structure of its pages, and garbage there ends the process with a signal. No check
beforehand can rule that out beside a live writer, so the command runs in a child.
"""

import os
import signal
import sys
import threading


def continue_in_child() -> None:
    """Returns in the child. The parent waits, and exits as the child did or with one line."""
    if sys.platform == "win32":
        return
    lifeline, held_end = os.pipe()
    child = os.fork()
    if not child:
        os.close(held_end)
        threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
        _silence_native_errors()
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(child, number))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if -code in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE):
        import resource

        from . import terminal
        from .exits import BAD_LOG

        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            terminal.error(
                f"the command crashed ({signal.Signals(-code).name}) under a memory limit of "
                f"{cap:,} bytes (ulimit -v). Raise that. If it crashes still, the log is damaged."
            )
            sys.exit(BAD_LOG)
        terminal.error(
            "the log is damaged: the pages of its data.mdb are malformed, and LMDB crashed on "
            f"them ({signal.Signals(-code).name}). Restore it from a backup."
        )
        sys.exit(BAD_LOG)
    sys.exit(code if code >= 0 else 128 - code)


def exit_on_signals() -> None:
    """As an exception, an interrupt or a kill lets a half-built log be removed."""

    def leave(number: int, frame: object) -> None:
        # Ctrl-C arrives twice, from the terminal and from the parent.
        for repeated in (signal.SIGINT, signal.SIGTERM):
            signal.signal(repeated, lambda number, frame: None)
        # The last flush must not wait for a reader that has stopped reading.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(128 + number)

    signal.signal(signal.SIGINT, leave)
    signal.signal(signal.SIGTERM, leave)


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _silence_native_errors() -> None:
    """A failed assertion in LMDB prints a line of its own."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
