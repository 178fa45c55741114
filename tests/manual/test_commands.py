"""`--help` reads well in 80 columns, and the manual's commands and flags are the product's."""

import re

import pytest
import typer
from typer.testing import CliRunner

from tests.support.manual import PAGES
from trtbuild_api import cli

COMMANDS = typer.main.get_command(cli.app).commands
MANUAL = "\n".join(page.read_text() for page in PAGES)


def flags(command):
    return {flag for each in COMMANDS[command].params for flag in (*each.opts, *each.secondary_opts)}


def help_of(*command):
    done = CliRunner().invoke(cli.app, [*command, "--help"], prog_name="trtbuild", terminal_width=78)
    assert done.exit_code == 0
    assert max(map(len, done.output.splitlines())) <= 80
    return done.output


def squeezed(text):
    return "".join(text.split())


def test_the_list_of_commands_cuts_no_sentence():
    shown = help_of()
    for name, command in COMMANDS.items():
        assert re.search(rf"(?m)^  {name} +{re.escape(command.help.splitlines()[0])}$", shown)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_every_flag_and_description_whole(command):
    shown = help_of(command)
    assert {flag for flag in flags(command) if flag[0] == "-"} <= set(re.findall(r"-[-\w]+", shown))
    for parameter in COMMANDS[command].params:
        assert parameter.help
        assert squeezed(parameter.help) in squeezed(shown)
    assert max(len(line) - len(line.lstrip()) for line in shown.splitlines()) <= 28


def test_help_shows_choices_and_defaults():
    shown = " ".join(help_of("build").split())
    assert "--precision fp32|fp16|int8|fp8" in shown
    assert "--fit pad|top_left|proportional|crop|cover|stretch" in shown
    assert "--max-det N Most detections for one image. Default: 300." in shown


def test_the_manual_uses_only_flags_that_exist():
    uses = re.findall(rf"trtbuild ({'|'.join(COMMANDS)}) ([^`|#&\n]*)", MANUAL.replace("\\\n", ""))
    used = {(command, flag) for command, rest in uses for flag in re.findall(r"(?<![\w-])--[-\w]+", rest)}
    assert len(used) > 30
    assert {(command, flag) for command, flag in used if flag not in {*flags(command), "--help"}} == set()
