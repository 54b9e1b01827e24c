"""examples/support.py against a scripted model, with real kills."""

import json
import runpy
import sys

import pytest
from support.audit import cli_json
from support.chat_server import INPUT_TOKENS, OUTPUT_TOKENS, tool_results, turn_of
from support.hosting import REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "support.py"
LOOK_UP = [("look_up", {"order": "A-100"})]
REFUND = [("refund", {"order": "A-100", "amount": 40})]
TWENTY_TURNS = [*[LOOK_UP] * 10, REFUND, *[LOOK_UP] * 8, "All done."]

# Each life is a fork, which spares it the import of the SDK. The parent has no threads.
KILLER = """
    import runpy
    example = runpy.run_path(sys.argv[2])
    moment, step = sys.argv[3], Run.step
    example["openai"].OpenAI().chat.completions.create

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def dying_step(run, name, function, *args, **options):
        def called():
            result = function(*args)
            if name == moment and lives == 0:
                die()
            return result

        is_new = name not in run.steps
        result = step(run, name, called, **options)
        if is_new and moment == "after every step":
            die()
        return result

    Run.step = dying_step
    sys.argv[1:] = ["--model", "m", "--state", LOG, "t", "Broken!", "--approve", "25"]
    lives = 0
    while child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL:
            lives += 1
            continue
        with System(LOG) as system:
            if not system.graph("t").questions():
                sys.exit(print("kills:", lives))
    os._exit(example["main"]())
"""


@pytest.fixture
def support(chat, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", chat.url)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["support.py", "--model", "m", "t", *arguments])
        status = runpy.run_path(str(EXAMPLE))["main"]()
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def refunds(tmp_path):
    bank = tmp_path / "refunds.jsonl"
    bank.touch()
    return lambda: [json.loads(line)["amount"] for line in bank.read_text().splitlines()]


@pytest.mark.parametrize(
    ("answer", "paid", "told"),
    [
        (["--approve"], [40], "Refunded 40."),
        (["--approve", "25"], [25], "Refunded 25."),
        (["--refuse"], [], "A person refused the refund."),
    ],
)
def test_a_refund_waits_for_a_person_who_may_change_it(chat, support, refunds, answer, paid, told):
    chat.play(LOOK_UP, REFUND, "Sorry\x1b[2J")
    assert support("Broken!")[1].startswith("Refund 40 for order A-100?")
    assert refunds() == []
    tokens = 3 * (INPUT_TOKENS + OUTPUT_TOKENS)
    assert support(*answer) == (0, f"Sorry\\x1b[2J\n{tokens} tokens so far\n")
    assert "No refund is waiting" in support(*answer)[1]
    assert (refunds(), len(chat.requests)) == (paid, 3)
    assert tool_results(chat.requests[-1]) == ['{"item": "teapot", "paid": 40}', told]


def test_bad_tool_calls_go_back_to_the_model_and_ask_nobody(chat, support):
    calls = [
        ("sing", {}),
        ("refund", {"order": "A-100", "amount": -1}),
        ("look_up", {"order": "Z"}),
    ]
    chat.play(calls, "I give up.")
    assert support("Broken!")[1].startswith("I give up.")
    told = [text.split(":")[0] for text in tool_results(chat.requests[-1])]
    assert told == ["There is no such tool. Use one of", "Bad arguments", "There is no such order."]


def test_a_failed_model_call_is_tried_again_within_its_step(chat, support):
    replies = iter([503, "Hello."])
    chat.reply = lambda request: next(replies)
    assert support("Broken!")[1].startswith("Hello.")
    (step,) = cli_json("why", "support-state", "-g", "t", "support")["steps"]
    assert (step["name"], step["outcome"], step["tries"]) == ("model-0", "done", 2)


def test_a_refusal_by_the_endpoint_fails_the_ticket_at_once(chat, support):
    chat.play(401)
    status, said = support("Broken!")
    assert (status, "mock refusal" in said, len(chat.requests)) == (1, True, 1)


@pytest.mark.parametrize(
    ("moment", "kills", "turns"),
    [("after every step", 39, range(20)), ("model-15", 1, [*range(16), *range(15, 20)])],
)
def test_a_kill_repeats_only_the_step_that_it_cut_short(
    chat, support, start_host, refunds, moment, kills, turns
):
    chat.play(*TWENTY_TURNS)
    assert start_host(KILLER, EXAMPLE, moment).output().endswith(f"All done.\nkills: {kills}\n")
    assert [turn_of(request) for request in chat.requests] == list(turns)
    assert refunds() == [25]


def test_a_kill_inside_the_refund_leaves_it_to_a_person(chat, support, start_host, refunds):
    chat.play(*TWENTY_TURNS)
    assert "replay_confirm_required" in start_host(KILLER, EXAMPLE, "refund-10.0").output()
    assert (refunds(), len(chat.requests)) == ([25], 11)
