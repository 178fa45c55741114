"""Warnings and progress on stderr: a bar on a terminal, and plain lines elsewhere."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from trtbuild_api.output import tell

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # TensorRT's errors are left to the message that ends the command, which quotes them.
        if record.name != "trtbuild.tensorrt" or record.levelno == logging.WARNING:
            tell(f"{record.levelname.lower()}: {self.format(record)}")


def show_warnings() -> None:
    """For the commands that set up no log of their own."""
    logging.lastResort = _Warnings(logging.WARNING)


@contextmanager
def show_progress(*, verbose: bool) -> Iterator[None]:
    try:
        with _stages(verbose):
            yield
    except KeyboardInterrupt:
        tell("Cancelled. Nothing was written.")
        raise


@contextmanager
def _stages(verbose: bool) -> Iterator[None]:
    logging.getLogger("trtbuild").setLevel(logging.INFO)
    if verbose or not sys.stderr.isatty():
        logging.getLogger("trtbuild" if verbose else "trtbuild.build").addHandler(logging.StreamHandler())
        yield
        return
    with progress_bar(counts=False) as bar:

        class Mover(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                text, fraction = record.getMessage(), getattr(record, "fraction", None)
                if fraction is None:  # a new stage, whose length is not known
                    for task in bar.task_ids:
                        bar.remove_task(task)
                    bar.add_task(text, total=None)
                else:
                    bar.update(bar.task_ids[-1], total=1, completed=fraction, description=text, refresh=True)

        for name in ("trtbuild.build", "trtbuild.progress"):
            logging.getLogger(name).addHandler(Mover())
        yield


def with_progress(images: Sequence[Item]) -> Iterator[Item]:
    """Off a terminal, a line for each tenth."""
    with progress_bar(counts=True) as bar:
        for done, image in enumerate(bar.track(images, description="Scoring"), 1):
            yield image
            if bar.disable and done * 10 // len(images) > (done - 1) * 10 // len(images):
                tell(f"{done} of {len(images)} images")


def progress_bar(*, counts: bool) -> "Progress":
    """It shows only on a terminal: the items done and the time left if it `counts`, or else a percentage."""
    from rich import progress
    from rich.console import Console

    bar, text = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
    counted = text, bar, progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    timed = bar, progress.TaskProgressColumn(), progress.TimeElapsedColumn(), text
    return progress.Progress(
        *(counted if counts else timed),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # lines for a pipe must stay in it
        disable=not sys.stderr.isatty(),
    )
