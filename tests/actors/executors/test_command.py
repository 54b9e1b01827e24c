import json
import os
import pickle
import select
import signal
import sys

import pytest
from support import PATIENCE, refused
from support.hosting import drive, events_of

from graphfold.actors import Retry, Stop, Work, command


def python(source, *arguments, **options):
    return command([sys.executable, "-I", "-c", source, *arguments], **options)


class Family:
    """A shell with a child. Both hold a named pipe open, so its end means that both are dead."""

    script = 'exec 3>"$0"; sleep 600 & echo up >&3; wait'

    def __init__(self, path):
        os.mkfifo(path)
        self.argv = ["sh", "-c", self.script, str(path)]
        self.pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._writer = os.open(path, os.O_WRONLY)

    def await_start(self):
        assert self._read(PATIENCE) == b"up\n"
        os.close(self._writer)

    def is_dead(self, within=0):
        return self._read(within) == b""

    def _read(self, within):
        return os.read(self.pipe, 3) if select.select([self.pipe], [], [], within)[0] else None


@pytest.fixture
def family(tmp_path):
    family = Family(tmp_path / "pipe")
    yield family
    os.close(family.pipe)


def test_the_prompt_goes_in_and_stdout_comes_out_once_across_a_restart(open_system, tmp_path):
    agents = {"prompt": lambda run: run.prompt, "tee": command(["tee", "-a", tmp_path / "seen"])}
    work = [Work(name, agent=name, instruction="潮 🌊\r\nmoons") for name in agents]
    for _ in range(2):
        graph = open_system(agents).graph("g")
        assert drive(graph, *work).status == "reconciled"
        assert graph.output("tee") == graph.output("prompt")
    assert (tmp_path / "seen").read_bytes() == graph.output("prompt").encode()


def test_no_shell_reads_the_arguments(open_system, tmp_path):
    text = "$(touch x) `touch y`; * > z"
    graph = open_system({"say": command(["printf", "%s", text], cwd=tmp_path)}).graph("g")
    drive(graph, Work("w", agent="say"))
    assert graph.output("w") == text
    assert os.listdir(tmp_path) == ["log"]


def test_the_program_gets_its_folder_its_variables_and_its_identity(
    open_system, tmp_path, monkeypatch
):
    monkeypatch.setenv("KEPT", "host")
    monkeypatch.setenv("HIDDEN", "host")
    show = python(
        "import json, os; print(json.dumps([os.getcwd(), dict(os.environ)]))",
        cwd=tmp_path,
        env={"ADDED": "given", "HIDDEN": None},
    )
    graph = open_system({"show": pickle.loads(pickle.dumps(show))}).graph("g")
    drive(graph, Work("w", agent="show"))
    cwd, env = json.loads(graph.output("w"))
    assert tmp_path.samefile(cwd)
    assert (env["KEPT"], env["ADDED"], env.get("HIDDEN")) == ("host", "given", None)
    names = ("GRAPH_ID", "WORK_ID", "RUN_ID", "ATTEMPT")
    assert [env[f"GRAPHFOLD_{name}"] for name in names] == ["g", "w", graph.work("w").run_id, "1"]
    assert "given" not in repr(show)


def test_large_streams_do_not_deadlock_and_bad_bytes_are_kept(open_system):
    noisy = python("import os; os.write(2, b'e' * 2**20); os.write(1, b'o' * 2**20 + b'\\xff')")
    graph = open_system({"noisy": noisy}).graph("g")
    drive(graph, Work("w", agent="noisy", instruction="i" * 2**20))
    assert graph.output("w") == "o" * 2**20 + "\\xff"


def test_a_nonzero_exit_fails_with_the_end_of_stderr_and_is_retried(open_system):
    fail = python("import sys; sys.stderr.write('first' + '.' * 9999 + 'last'); sys.exit(3)")
    graph = open_system({"fail": fail}).graph("g")
    error = drive(graph, Work("w", agent="fail", retry=Retry(2, delay=0))).failures["w"]
    assert "status 3" in error
    assert error.endswith("last")
    assert "first" not in error
    assert graph.work("w").attempts == 2


def test_a_program_may_open_its_standard_streams_by_name(open_system):
    agents = {
        "out": command(["sh", "-c", "echo first; head -n1 /dev/stdin > /dev/stdout; echo third"]),
        "err": command(["sh", "-c", "echo the cause >&2; echo bye > /dev/stderr; exit 1"]),
    }
    graph = open_system(agents).graph("g")
    result = drive(graph, Work("out", "out", "second"), Work("err", "err"))
    assert graph.output("out") == "first\nsecond\nthird\n"
    assert result.failures["err"].endswith("the cause\nbye")


def test_a_program_that_kills_its_own_group_fails(open_system):
    graph = open_system({"sh": command(["sh", "-c", "read _; kill -KILL 0"])}).graph("g")
    assert "signal 9" in drive(graph, Work("w", agent="sh")).failures["w"]


def test_a_host_that_ignores_sigchld_learns_the_exit_status(start_host):
    source = """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with System(LOG, {"sh": command(["sh", "-c", "exit 3"])}) as system:
            system.graph("g").schedule_update(add_work=[Work("w", "sh")])
            print(system.graph("g").reconcile_and_wait().failures["w"])
    """
    assert "status 3" in start_host(source).output()


def test_text_is_utf8_in_an_ascii_locale_which_the_program_inherits(start_python, log_path):
    source = r"""if True:
        import sys
        from graphfold.actors import System, Work, command
        assert sys.getfilesystemencoding() == "ascii"
        script = 'head -n1; echo "$0 $X $GRAPHFOLD_WORK_ID $LC_ALL/$LC_CTYPE"'
        agent = command(["sh", "-c", script, "\u00e9"], env={"X": "\u00df", "LC_CTYPE": None})
        with System(sys.argv[1], {"sh": agent}) as system:
            system.graph("g").schedule_update(add_work=[Work("\u6f6e", "sh", "\U0001f30a")])
            system.graph("g").reconcile_and_wait()
            print(ascii(system.graph("g").output("\u6f6e")))
    """
    host = start_python("-c", source, log_path, env={"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert host.output() == ascii("🌊\né ß 潮 C/\n") + "\n"


def test_a_program_that_signals_its_own_group_fails_naming_the_signal(open_system):
    graph = open_system({"sh": command(["sh", "-c", "kill -TERM 0"])}).graph("g")
    assert "signal 15" in drive(graph, Work("w", agent="sh")).failures["w"]


@pytest.mark.parametrize(
    ("agent", "named"),
    [
        (command(["no-such-program"]), "no-such-program"),
        (command(["true"], cwd="no-such-folder"), "no-such-folder"),
        (python("print('x' * 2**24)"), "over the limit"),
    ],
)
def test_what_no_retry_can_cure_fails_at_once(open_system, agent, named):
    graph = open_system({"a": agent}).graph("g")
    assert named in drive(graph, Work("w", agent="a", retry=Retry(3, delay=0))).failures["w"]
    assert graph.work("w").attempts == 1


@pytest.mark.parametrize(
    ("argv", "options", "named"),
    [
        ("ls -l", {}, "no shell"),
        ([], {}, "the command"),
        (["ls", 1], {}, "a part of the command"),
        (["ls", "a\0"], {}, "NUL"),
        (["ls"], {"cwd": 1}, "cwd"),
        (["ls"], {"env": {"PORT": 80}}, "PORT"),
        (["ls"], {"env": {"A=B": ""}}, "A=B"),
    ],
)
def test_a_bad_command_is_refused_where_it_is_written(argv, options, named):
    with refused("invalid_argument", named):
        command(argv, **options)


@pytest.mark.parametrize("how", ["stop", "pause", "close"])
def test_the_program_and_its_children_are_dead_when_the_attempt_ends(open_system, family, how):
    system = open_system({"sh": command(family.argv)}, stop_grace=PATIENCE)
    graph = system.graph("g")
    graph.schedule_update(add_work=[Work("w", agent="sh")])
    family.await_start()
    assert not family.is_dead()
    if how == "close":
        system.close(grace=0)
    else:
        graph.stop() if how == "pause" else graph.schedule_update(stop=[Stop("w", "unwanted")])
        drive(graph)
    assert family.is_dead()

    graph = open_system({"sh": command(["printenv", "GRAPHFOLD_ATTEMPT"])}).graph("g")
    graph.wake()
    drive(graph)
    if how == "stop":
        assert graph.work("w").state == "stopped"
    else:
        assert graph.output("w") == "2\n"


def test_a_timeout_kills_the_program(open_system):
    graph = open_system({"sleep": command(["sleep", "600"])}, stop_grace=PATIENCE).graph("g")
    result = drive(graph, Work("w", agent="sleep", timeout=0.1, retry=Retry(2, delay=0)))
    assert result.failures["w"].type == "TimeoutError"
    assert graph.work("w").attempts == 2


def test_children_left_behind_by_a_successful_program_are_killed(open_system, family):
    argv = ["sh", "-c", family.script.replace("wait", "echo done"), family.argv[-1]]
    graph = open_system({"sh": command(argv)}).graph("g")
    drive(graph, Work("w", agent="sh"))
    family.await_start()
    assert graph.output("w") == "done\n"
    assert family.is_dead()


HOST = """
    system = System(LOG, {"sh": command(sys.argv[2:])})
    system.graph("g").schedule_update(add_work=[Work("w", agent="sh")])
    if input() == "fork":
        if os.fork() == 0:
            print("forked", flush=True)  # Only once it runs has it given up the log's lock.
            sys.stdin.read()
            os._exit(0)
        time.sleep(600)
"""
IN_ITS_OWN_GROUP = "import os, sys; os.setpgid(0, 0); os.execvp('sh', sys.argv[1:])"


@pytest.mark.parametrize("ending", ["sigkill", "sigkill after a fork", "own group", "no close"])
def test_the_group_dies_with_the_host(start_host, open_system, family, ending):
    wrapper = [sys.executable, "-c", IN_ITS_OWN_GROUP] if ending == "own group" else []
    host = start_host(HOST, *wrapper, *family.argv)
    with host.process.stdin as commands:
        family.await_start()
        assert not family.is_dead()
        if ending == "no close":
            print("exit", file=commands, flush=True)
            assert host.wait() == 0
        else:
            if ending == "sigkill after a fork":
                print("fork", file=commands, flush=True)
                assert host.line() == "forked"
            host.kill()
            assert host.wait() == -signal.SIGKILL
        assert family.is_dead(within=PATIENCE)

    graph = open_system({"sh": command(["printenv", "GRAPHFOLD_RUN_ID"])}).graph("g")
    assert drive(graph).status == "reconciled"
    (claim,) = events_of(graph, "intent_claimed")
    assert graph.output("w") == claim.value["run_id"] + "\n"
