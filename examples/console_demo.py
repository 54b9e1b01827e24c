"""The chat example with a few hundred scripted guests, and the console on it. Ctrl-C ends both.

    python examples/console_demo.py [GUESTS]

The model is a script, so this needs no key or network. The log goes into a temporary folder.
"""

import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

from graphfold.actors import Retry, Run, System, agent, current_run, step
from graphfold.eventlog import GraphError

NAMES = ["ada", "bo", "chen", "dara", "emil", "farah", "gus", "hana", "ivo", "june", "kofi", "lena"]
TENANTS = ["acme", "acme", "globex", "initech"]
SMALL_TALK = ["Hello! What rooms do you have?", "Is there room for two on Friday?", "Good evening."]
ORDERS = ["A single, please.", "I will take the double.", "Please book the suite."]
COMPLAINTS = ["The heating was out all night.", "I was charged twice.", "My flight was cancelled."]


@dataclass
class Claim:
    guest: str
    complaint: str
    paid: int


@dataclass
class Settlement:
    amount: int
    method: Literal["card", "voucher"] = "card"
    note: str | None = None


@agent
def refund(run: Run, claim: Claim) -> str:
    """Beside the chats, so that there are forms, failures and unknown outcomes to look at."""
    find_stay(claim.guest)
    settlement = Settlement(claim.paid)
    if claim.paid > 200:
        settlement = run.wait("settle", ask=claim, type=Settlement)
    return pay_back(settlement.amount, settlement.method)


@step(retry=Retry(2, delay=0.1), log_args=True)
def find_stay(guest: str) -> dict[str, int]:
    current_run().spend(tokens=random.randint(300, 900))
    if random.random() < 0.35:
        raise ConnectionError("the hotel's records do not answer")
    return {"nights": random.randint(1, 4)}


@step(replay="confirm", log_args=True)
def pay_back(amount: int, method: str) -> str:
    if random.random() < 0.08:
        raise TimeoutError("the bank did not reply in 30 s")
    return f"refunded {amount} by {method}"


def arrive(system: System, number: int, chats: list[str]) -> None:
    name, tenant = f"{random.choice(NAMES)}-{number}", random.choice(TENANTS)
    if number % 3 == 0:
        claim = Claim(name, random.choice(COMPLAINTS), random.choice([90] * 8 + [140] * 4 + [400]))
        system.start(refund, claim, id=f"refund-{number}", labels={"tenant": tenant})
    else:
        chats.append(system.start("chat", id=f"{tenant}.{name}", labels={"tenant": tenant}).id)
        system.handle(chats[-1]).post(random.choice(SMALL_TALK * 5 + ORDERS))


def live(system: System, chats: list[str], bookings: Path) -> None:
    """One guest speaks or leaves, and one pays."""
    handle = system.handle(random.choice(chats[-20:]))
    with suppress(GraphError):  # That chat has ended.
        if random.random() < 0.03:
            handle.cancel(by="guest", reason="closed the window")
        elif not handle.questions():
            handle.post(random.choice(SMALL_TALK * 3 + ORDERS[:2] * 3 + ORDERS))
    for file in bookings.glob("*"):
        if file.read_text().endswith("held") and random.random() < 0.1:
            system.post(f"paid-{file.name}", {"order": file.name}, key=file.name)


def main(folder: Path, guests: int) -> None:
    log, bookings, chats = folder / "hotel", folder / "bookings", list[str]()
    os.environ |= {"CHAT_STATE": str(log), "CHAT_BOOKINGS": str(bookings), "CHAT_MODEL": ""}
    import chat  # It reads those settings.

    with System(log, [*chat.AGENTS, refund], shared=True) as system:
        system.recover()
        console = subprocess.Popen([sys.executable, "-m", "graphfold.cli", "ui", log])
        try:
            for number in count(1):
                if number <= guests or number % 8 == 0:
                    arrive(system, number, chats)
                if number > guests:
                    live(system, chats, bookings)
                    time.sleep(0.4)
        finally:
            console.terminate()
            console.wait()


if __name__ == "__main__":
    logging.getLogger("graphfold").setLevel(logging.ERROR)  # The failures are part of the script.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 240)
