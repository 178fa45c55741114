"""How far an upload or a job has come, and the bar that shows it."""

from collections.abc import Callable, Generator
from contextlib import contextmanager

from trtbuild_client.schema_base import Record


class Progress(Record):
    message: str
    fraction: float | None = None
    """From 0 to 1, if the stage's length is known."""
    target: str | None = None


Report = Callable[[Progress], object]


@contextmanager
def reporting(progress: Report | bool) -> Generator[Report]:
    if not isinstance(progress, bool):
        yield progress
        return
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    layout = "{bar:20} {elapsed} {desc}"
    with tqdm(total=1, desc="Waiting", bar_format=layout, leave=False, disable=not progress or None) as bar:

        def show(step: Progress) -> None:
            bar.n = step.fraction or 0
            text = f"{step.target}: {step.message}" if step.target else step.message
            bar.set_description_str("".join(filter(str.isprintable, text)))

        yield show
