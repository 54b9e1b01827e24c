"""A run is killed in the middle, its directory is deleted, and it finishes in an empty one.

A folder stands in for the bucket, so this needs no account. Each host is a real process.
"""

import argparse
import multiprocessing
import os
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from graphfold.actors import System, Work

INVOICES = 6
LEASE = 2


def host(folder, machine, dies_at):
    """The file `charges` stands in for the bank."""

    def charge(invoice):
        with open(folder / "charges", "a") as charges:
            print(invoice, file=charges)
        print(f"    charged {invoice}", flush=True)

    def bill(run):
        for invoice in range(1, INVOICES + 1):
            if invoice == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            run.step(f"charge-{invoice}", charge, invoice, replay="confirm")
        return "all billed"

    replica = (folder / "bucket").as_uri()
    with System(folder / machine, {"bill": bill}, replica=replica, replica_lease=LEASE) as system:
        graph = system.graph("billing")
        graph.schedule_update([Work("december", "bill")])
        graph.reconcile_and_wait()
        print(f"    {graph.output('december')}")


def run_host(title, *arguments):
    print(title, flush=True)
    process = multiprocessing.get_context("spawn").Process(target=host, args=arguments)
    process.start()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"the host failed with status {process.exitcode}")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    folder = Path(tempfile.mkdtemp(prefix="graphfold-demo-"))
    run_host(f"A host starts to charge {INVOICES} invoices.", folder, "first", 4)
    shutil.rmtree(folder / "first")
    print("It is killed with SIGKILL, and its directory is deleted.")
    run_host(
        f"A host with an empty directory waits out the {LEASE} s lease.", folder, "second", None
    )
    print(f"\nThe bank saw {len((folder / 'charges').read_text().split())} charges.")
    print("Make a copy for an audit, from the bucket alone:")
    copy = ["restore", (folder / "bucket").as_uri(), str(folder / "copy")]
    print("   ", shlex.join([sys.executable, "-m", "graphfold.cli", *copy]))


if __name__ == "__main__":
    main()
