"""Warnings and a build's progress on stderr: a bar on a terminal, and plain lines elsewhere."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trtbuild_api.cli.output import plain


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # TensorRT's errors are left to the message that ends the command, which quotes them.
        if record.name != "trtbuild.tensorrt" or record.levelno == logging.WARNING:
            print(f"{record.levelname.lower()}: {plain(self.format(record))}", file=sys.stderr)


def show_warnings() -> None:
    """For the commands that set up no log of their own."""
    logging.lastResort = _Warnings(logging.WARNING)


@contextmanager
def show_progress(*, verbose: bool) -> Iterator[None]:
    logging.getLogger("trtbuild").setLevel(logging.INFO)
    if verbose or not sys.stderr.isatty():
        logging.getLogger("trtbuild" if verbose else "trtbuild.build").addHandler(logging.StreamHandler())
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:

        class Mover(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                fraction = getattr(record, "fraction", None)
                if fraction is None:  # a new stage, whose length is not known
                    for task in bar.task_ids:
                        bar.remove_task(task)
                    bar.add_task(record.getMessage(), total=None)
                else:
                    bar.update(
                        bar.task_ids[-1],
                        total=1,
                        completed=fraction,
                        description=record.getMessage(),
                        refresh=True,
                    )

        for name in ("trtbuild.build", "trtbuild.progress"):
            logging.getLogger(name).addHandler(Mover())
        yield
