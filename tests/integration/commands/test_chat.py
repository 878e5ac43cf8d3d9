import contextlib
import os
import pty
import subprocess

import pytest

from tests.support.chats import say
from tests.support.server import DYN, environment

pytestmark = pytest.mark.slow


def expected_content(sim, *texts):
    """Return the response to a conversation that alternates between user and assistant."""
    messages = [say(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    return sim.chat(messages, max_tokens=4).json()["choices"][0]["message"]["content"]


def test_piped_input_is_appended_to_the_prompt(sim):
    result = sim.command("chat", "--max-tokens", 4, "Sum", "up:", stdin="Text.\n")
    assert result.stdout == expected_content(sim, "Sum up:\n\nText.") + "\n"


def test_an_error_response_goes_to_standard_error(sim):
    result = sim.command("chat", "--model", "green", "Hi")
    assert (result.returncode, result.stdout, "red, blue" in result.stderr) == (1, "", True)


def test_a_conversation_on_a_terminal_remembers_its_turns(sim):
    ours, theirs = pty.openpty()
    command = [DYN, "chat", "--url", sim.url, "--max-tokens", "4"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=environment(TERM="dumb"), **streams) as chat:
        os.close(theirs)
        screen = b""
        for turn, line in enumerate((b"One\n", b"Two\n", b"/exit\n"), 1):
            while screen.count(b"\n> ") < turn:
                screen += os.read(ours, 4096)
            os.write(ours, line)
        with contextlib.suppress(OSError):
            while os.read(ours, 4096):
                pass
    os.close(ours)
    assert chat.returncode == 0
    assert expected_content(sim, "One", expected_content(sim, "One"), "Two") in screen.decode()


def test_a_reader_that_stops_early_is_no_error(sim):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "wb") as closed_pipe:
        result = subprocess.run(
            [DYN, "chat", "Hi"],
            env=environment(DYN_URL=sim.url),
            stdin=subprocess.DEVNULL,
            stdout=closed_pipe,
            stderr=subprocess.PIPE,
        )
    assert (result.returncode, result.stderr) == (0, b"")
