"""`trtbuild doctor`."""

import typer

from trtbuild import facade
from trtbuild_api.cli.output import say


def doctor() -> None:
    """Check the driver, the GPUs and TensorRT.

    It lists the flavours and plugins, then builds and runs a tiny engine.
    """
    failures: set[str] = set()
    for state, subject, detail in facade.diagnose():
        say(f"{state:<7} {subject:<17} {'For the reason above.' if detail in failures else detail}")
        if state == "FAILED":
            failures.add(detail)
    if failures:
        raise typer.Exit(1)
