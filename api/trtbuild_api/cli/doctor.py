"""`trtbuild doctor`."""

import typer

from trtbuild_api.output import say


def doctor() -> None:
    """Check the driver, the GPUs and TensorRT.

    It lists the flavours and plugins, then builds and runs a tiny engine.
    """
    from trtbuild.builder.tools.diagnosis import diagnose

    failures: set[str] = set()
    for state, subject, detail in diagnose():
        say(f"{state:<7} {subject:<17} {'For the reason above.' if detail in failures else detail}")
        if state == "FAILED":
            failures.add(detail)
    if failures:
        raise typer.Exit(1)
