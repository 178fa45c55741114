"""`trtbuild predict` on videos, URLs and cameras."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import trtbuild
from trtbuild.core.tasks import task_of_result
from trtbuild.runtime.video.addresses import Address
from trtbuild.runtime.video.sources import sources_of
from trtbuild_api.cli.progress import progress_bar
from trtbuild_api.cli.saving import DRAWING, FreePaths
from trtbuild_api.output import one_line, say, tell


def predict_videos(
    model: "trtbuild.Model",
    sources: Sequence[str | os.PathLike[str]],
    reconnect: float,
    *,
    track: bool,
    as_json: bool,
    save: Path | None,
    **predict_keywords: Any,
) -> bool:
    """Runs them together, and returns whether all were read whole."""
    addresses, succeeded = {}, True
    for index, source in enumerate(sources):
        try:
            addresses[index] = Address.of(source)
        except trtbuild.InputError as error:
            tell(f"error: {one_line(error)}")
            succeeded = False
    opened = sources_of({index: sources[index] for index in addresses}, reconnect)
    labels = {index: address.label for index, address in addresses.items()}
    stream = model.stream(opened, track=track, with_frames=bool(save), **predict_keywords)
    paths = _saved_paths(save, addresses) if save else {}
    writers: dict[int, Any] = {}
    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar(counts=True))
        tasks = {index: bar.add_task(one_line(label), total=None) for index, label in labels.items()}
        try:
            for item in stack.enter_context(closing(stream)):
                result, image = item if save else (item, None)
                index = result.source
                if as_json:
                    line = {"video": labels[index], "device": result.device, **result.to_dict()}
                    print(json.dumps(line), flush=True)
                else:
                    say(one_line(f"{labels[index]}{f' [{index}]' * (len(sources) > 1)}: {_summary(result)}"))
                if save:
                    if index not in writers:
                        from trtbuild.runtime.video.writing import VideoWriter

                        writer = VideoWriter(paths[index], opened[index].pixel_aspect, DRAWING)
                        writers[index] = stack.enter_context(closing(writer))
                    writers[index].write(result.draw(image), result.time)
                bar.update(tasks[index], advance=1, total=opened[index].frame_count)
        except trtbuild.InputError as error:
            tell(f"error: {error}")
            succeeded = False
    for index in writers:
        tell(f"Saved {one_line(paths[index])}")
    return succeeded


def _summary(result: "trtbuild.Result") -> str:
    if not (task := task_of_result(result)).has_boxes:
        found = task.summary(result)
    elif result.track_ids is not None:
        pairs = zip(result.names, result.track_ids, strict=True)
        found = ", ".join(name if number < 0 else f"{name} #{number}" for name, number in pairs)
    else:
        found = ", ".join(f"{count} {name}" for name, count in Counter(result.names).items())
    dropped = f" ({result.dropped} dropped so far)" if result.dropped else ""
    return f"frame {result.frame} at {result.time:.2f} s{dropped}: {found or 'nothing'}"


def _saved_paths(folder: Path, addresses: Mapping[int, Address]) -> dict[int, Path]:
    files = {index: Path(x.label) for index, x in addresses.items() if x.is_live is False}
    free = FreePaths(list(files.values()))
    return {
        index: free.claim(folder, files[index].stem if index in files else f"stream-{index}", ".mp4")
        for index in addresses
    }
