"""`trtbuild doctor`."""

import typer

from trtbuild import facade
from trtbuild_api.cli.output import say


def doctor() -> None:
    """Show the driver, GPUs, TensorRT flavours and plugins, then build and run a tiny engine."""
    failures: set[str] = set()
    for state, subject, detail in facade.diagnose():
        say(f"{state:<7} {subject:<17} {'For the reason above.' if detail in failures else detail}")
        if state == "FAILED":
            failures.add(detail)
    if failures:
        raise typer.Exit(1)
