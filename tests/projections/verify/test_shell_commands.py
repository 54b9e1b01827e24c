import shutil
import subprocess

import pytest

from graphfold.projections.explain.commands import shell_command

AWKWARD = ["a b", "it's", "$(echo no)", "`x`; y", "*", "雪", "a\u202e1'\\n", "line\nbreak", "~"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("word", AWKWARD)
def test_a_shell_reads_each_word_back(word):
    command = shell_command("why", word, word, word, options={"--all": None})
    assert command.isprintable()
    script = 'graphfold() { printf "%s\\0" "$@"; }; ' + command
    words = subprocess.check_output(["bash", "-c", script]).decode().split("\0")
    assert words == ["why", word, "--graph", word, word, "--all", ""]


def test_ids_that_look_like_options_stay_arguments():
    command = shell_command("why", "state", "-g", "--json", options={"--all": None})
    assert command == "graphfold why state --graph=-g --all -- --json"
