"""Run a line of the manual as the `trtbuild` command."""

import logging
import shlex

import pytest
from typer.testing import CliRunner

from trtbuild_api import cli


def run_command(line):
    """In this process, because each new one would import torch again."""
    program, *arguments = shlex.split(line)
    assert program == "trtbuild"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("trtbuild", "trtbuild.build", "trtbuild.progress"):  # a command adds to these
            patch.setattr(logger := logging.getLogger(name), "handlers", [])
            patch.setattr(logger, "level", logger.level)
        done = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done
