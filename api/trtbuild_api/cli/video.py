"""`trtbuild predict` on videos, URLs and cameras."""

import json
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trtbuild
from trtbuild.facade import Address, names_video
from trtbuild_api.cli.output import one_line, say, tell
from trtbuild_api.cli.saving import FreePaths

if TYPE_CHECKING:
    from rich.progress import Progress


def is_video(argument: str | os.PathLike[str]) -> bool:
    return names_video(argument)


def predict_videos(
    model: "trtbuild.Model",
    sources: Sequence[str | os.PathLike[str]],
    *,
    track: bool,
    as_json: bool,
    save: Path | None,
    **predict_keywords: Any,
) -> bool:
    """Runs them together, and returns whether all were read whole."""
    from trtbuild.facade import sources_of

    addresses, succeeded = {}, True
    for index, source in enumerate(sources):
        try:
            addresses[index] = Address.of(source)
        except trtbuild.InputError as error:
            tell(f"error: {one_line(error)}")
            succeeded = False
    opened = sources_of({index: sources[index] for index in addresses})
    labels = {index: address.label for index, address in addresses.items()}
    stream = model.stream(opened, track=track, with_frames=True, **predict_keywords)
    paths = _saved_paths(save, addresses) if save else {}
    writers: dict[int, Any] = {}
    with ExitStack() as stack:
        bar = stack.enter_context(_progress_bar())
        tasks = {index: bar.add_task(one_line(label), total=None) for index, label in labels.items()}
        try:
            for result, image in stack.enter_context(closing(stream)):
                index = result.source
                if as_json:
                    line = {"video": labels[index], "device": result.device, **result.to_dict()}
                    print(json.dumps(line), flush=True)
                else:
                    say(one_line(f"{labels[index]}{f' [{index}]' * (len(sources) > 1)}: {_summary(result)}"))
                if save:
                    if index not in writers:
                        from trtbuild.facade import VideoWriter

                        writers[index] = stack.enter_context(closing(VideoWriter(paths[index])))
                    writers[index].write(result.draw(image), result.time)
                bar.update(tasks[index], advance=1, total=opened[index].frame_count)
        except trtbuild.InputError as error:
            tell(f"error: {error}")
            succeeded = False
    for index in writers:
        tell(f"Saved {one_line(paths[index])}")
    return succeeded


def _summary(result: "trtbuild.Result") -> str:
    if result.probabilities is not None:
        found = f"{result.names[0]} {result.scores[0]:.3f}" if len(result) else ""
    elif result.track_ids is not None:
        pairs = zip(result.names, result.track_ids, strict=True)
        found = ", ".join(name if number < 0 else f"{name} #{number}" for name, number in pairs)
    else:
        found = ", ".join(f"{count} {name}" for name, count in Counter(result.names).items())
    dropped = f" ({result.dropped} dropped so far)" if result.dropped else ""
    return f"frame {result.frame} at {result.time:.2f} s{dropped}: {found or 'nothing'}"


def _progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # lines for a pipe must stay in it
        disable=not sys.stderr.isatty(),
    )


def _saved_paths(folder: Path, addresses: Mapping[int, Address]) -> dict[int, Path]:
    files = {index: Path(x.label) for index, x in addresses.items() if x.is_live is False}
    free = FreePaths(list(files.values()))
    return {
        index: free.claim(folder, files[index].stem if index in files else f"stream-{index}", ".mp4")
        for index in addresses
    }
