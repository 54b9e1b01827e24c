"""The process that starts a command's program, reports its exit, and kills it if the host dies.

It is run as a script, and leads the program's process group. The host cannot be the program's
parent: one that ignores SIGCHLD never learns an exit status.
"""

import contextlib
import marshal
import os
import select
import signal
import subprocess
import sys
import threading
from io import BufferedWriter

_POLL_SECONDS = 0.05


def main(host: int, reports: int) -> None:
    """Reads what to run from stdin, and writes two lines to the descriptor `reports`.

    The first has the program's pid, or else a negated errno and whether `cwd` caused it. The second
    has its exit status.
    """
    # A program may signal its own group.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    argv, cwd, env, prompt = marshal.load(sys.stdin.buffer)
    try:
        program = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            cwd=cwd,
            env=env,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )
    except OSError as error:
        os.write(reports, b"%d %d\n" % (-(error.errno or 0), error.filename == cwd))
        return
    try:
        os.write(reports, b"%d 0\n" % program.pid)
        os.close(1)
        os.close(2)
        threading.Thread(target=_feed, args=(program.stdin, prompt)).start()
        threading.Thread(target=lambda: os.write(reports, b"%d\n" % program.wait())).start()
        # Our stdin closes when the host dies, unless a fork of the host holds it.
        while os.getppid() == host and not select.select([0], [], [], _POLL_SECONDS)[0]:
            pass
    finally:
        # Some programs, such as `timeout`, move to a group of their own.
        for group in (program.pid, 0):
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)


def _feed(stdin: BufferedWriter, prompt: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), stdin:
        stdin.write(prompt)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
