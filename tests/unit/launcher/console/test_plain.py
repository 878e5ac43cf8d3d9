import json

import pytest

from dyn_cli.ipc.admin import LogLine
from dyn_cli.ipc.control import LogMessage
from dyn_cli.launcher.console.plain import Console, JsonConsole
from dyn_cli.launcher.console.terminal import TerminalConsole


@pytest.mark.parametrize("console_type", [Console, TerminalConsole])
@pytest.mark.parametrize(
    ("message", "printed"),
    [
        (LogMessage("Up.", "info"), "[w] Up.\n"),
        (LogMessage("Slow.", "warning"), "[w] Warning: Slow.\n"),
        (LogMessage("Down.\n[dyn] Up.", "error"), "[w] Error: Down.\n[w] [dyn] Up.\n"),
        (LogMessage("WARNING 12-29 from the engine"), "[w] WARNING 12-29 from the engine\n"),
    ],
)
def test_text_is_prefixed_with_its_source_and_level(capsys, console_type, message, printed):
    console_type().log(message, "w")
    assert capsys.readouterr().err == printed


@pytest.mark.parametrize(
    ("message", "level"),
    [
        (LogMessage("The model wrote ERROR.", "info"), "info"),
        (LogMessage("worker-0 was killed.", "warning"), "warning"),
        (LogMessage("Two\nlines.", "error"), "error"),
        (LogMessage("INFO from the engine"), "info"),
        (LogMessage("(EngineCore) WARNING from the engine"), "warning"),
        (LogMessage("Error: from dyn's code in an engine's subprocess"), "error"),
    ],
)
def test_json_has_a_records_level_and_classifies_only_raw_output(capsys, message, level):
    JsonConsole().log(message, "w")
    entry = json.loads(capsys.readouterr().err)
    assert (entry["source"], entry["level"], entry["message"]) == ("w", level, message.text)


def test_forwarded_lines_keep_their_level():
    console, lines = Console(), []
    with console.forward_to(lines.append):
        console.warning("Slow.")
    console.info("Not forwarded.")
    assert lines == [LogLine("dyn", "Slow.", "warning")]
