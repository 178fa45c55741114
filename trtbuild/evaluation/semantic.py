"""A dataset with a PNG mask for each image, and the counts of pixels from which mIoU follows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trtbuild.core.errors import InputError
from trtbuild.core.images.listing import files_under, image_files
from trtbuild.evaluation.classes import match_classes
from trtbuild.evaluation.dataset import Dataset, Example, ModelInfo, some
from trtbuild.evaluation.dataset_yaml import DatasetYaml, listed_images

_FOLDERS = ("masks", "annotations", "labels")
_VOID, _LEVELS = 255, 1 << 16
_IGNORED, _UNKNOWN = -1, -2
_SAVE_LABELS = "Save each pixel's label as a grey level or a palette's index."


def read_masks(
    sources: Sequence[Path],
    model_info: ModelInfo,
    description: DatasetYaml | None,
    notes: list[str],
    strict: bool,
) -> Dataset:
    """Each source is a folder of images, or a list of them. `notes` are those so far."""
    settings, roots = (description.settings, [description.root]) if description else ({}, [])
    folders = [str(settings["masks_dir"])] if "masks_dir" in settings else _FOLDERS
    images = [x for own in sources for x in (image_files(own) if own.is_dir() else listed_images(own, roots))]
    masks = {x: next(filter(Path.is_file, _places(x, folders)), None) for x in images}
    if not (examples := [Example(image, [], mask=mask) for image, mask in masks.items() if mask]):
        raise InputError(
            f"No image in {some(sources)} has a mask. That of images/val/a.jpg is {folders[0]}/val/a.png, "
            "with a label in each pixel."
        )
    if bare := [image.name for image, mask in masks.items() if not mask]:
        notes.append(f"Images with no mask are left out: {some(bare, 3)}.")
    claimed = set(masks.values())
    places = (x.parent for own in sources if own.is_dir() for x in _places(own / "any.jpg", folders))
    files = (
        x
        for place in places
        if any(x and x.is_relative_to(place) for x in claimed)
        for x in files_under(place)
    )
    orphans = [Example(x, [], mask=x) for x in files if x.suffix == ".png" and x not in claimed]
    fate = "They count as missed." if strict else "They are not scored: --strict counts them as missed."
    if orphans:
        notes.append(f"There is no image for {some((x.image.name for x in orphans), 3)}. {fate}")

    seen = {int(level): x.mask for x in examples + orphans * strict for level in np.unique(_read(x))}
    labels, names = _labels(set(seen), model_info.names, description, notes)
    if unknown := [level for level in seen if labels[level] == _UNKNOWN]:
        raise InputError(
            f"{seen[unknown[0]]} has the value {unknown[0]}, which is not a class's label, or {_VOID} for a pixel to "
            "ignore. Give names or label_mapping in the dataset's YAML."
        )
    if lacking := names[len(model_info.names) :]:
        notes.append(f"The model has no class named {some(map(repr, lacking))}. {fate}")
        labels[(labels >= len(model_info.names)) & (not strict)] = _IGNORED
    return Dataset(examples, names, notes, orphans, strict, labels)


def count_pixels(example: Example, found: NDArray[Any] | None, dataset: Dataset) -> NDArray[Any]:
    """By label: the pixels that have it, that were given it, and both. With no `found`, all are missed."""
    assert dataset.pixel_labels is not None
    truth = dataset.pixel_labels[_read(example)]
    if found is not None and found.shape != truth.shape:
        sizes = (f"{x.shape[1]}x{x.shape[0]}" for x in (truth, found))
        raise InputError(f"{example.mask} is {next(sizes)}, and its upright image is {next(sizes)}.")
    kept = truth != _IGNORED
    given, right = (truth[:0, 0],) * 2 if found is None else (found[kept], truth[truth == found])
    return np.stack([np.bincount(x, minlength=len(dataset.names)) for x in (truth[kept], given, right)])


def _labels(
    seen: set[int], ours: Sequence[str], description: DatasetYaml | None, notes: list[str]
) -> tuple[NDArray[np.int32], list[str]]:
    """The model's label for each of a mask's levels, and the names by label."""
    theirs = (description and description.names) or ours
    theirs = [ours[0], *theirs] if len(theirs) == 1 and len(ours) == 2 else theirs
    classes = match_classes(dict(enumerate(theirs)), ours)
    notes += classes.notes
    own = np.full(_LEVELS, _UNKNOWN, np.int32)
    own[[_VOID, _LEVELS - 1]] = _IGNORED
    own[: len(theirs)] = [classes.labels[level] for level in range(len(theirs))]
    labels, mapping = own.copy(), description.settings.get("label_mapping", {}) if description else {}
    try:
        for level, label in mapping.items():
            if int(level) >= 0:
                labels[int(level)] = (
                    own[int(label)] if label not in ("ignore_label", "", "null") else _IGNORED
                )
    except (AttributeError, ValueError, TypeError, IndexError):
        raise InputError("`label_mapping` must map a mask's values to labels, or to ignore_label.") from None
    if len(theirs) == 2 and not mapping and seen - {0} in ({_VOID}, {_LEVELS - 1}):
        notes.append(f"The masks are black and white, so white is taken as {theirs[1]!r}.")
        labels[max(seen)] = own[1]
    return labels, classes.names


def _places(image: Path, folders: Sequence[str]) -> list[Path]:
    """Its path with the last `images` replaced."""
    top = next((x for x in image.parents if x.name.lower() == "images"), None)
    return [top.parent / name / image.relative_to(top).with_suffix(".png") for name in folders] if top else []


def _read(example: Example) -> NDArray[np.uint16]:
    """A palette's indices, or grey levels."""
    assert example.mask
    try:
        with Image.open(example.mask, formats=["PNG"]) as image:
            # Pillow keeps only their high bytes, which would make every label 0.
            if image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in image.tile):
                raise ValueError("it has several channels of 16 bits. Save one channel.")
            levels = np.asarray(image.convert("RGBA") if image.mode == "LA" else image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{example.mask} cannot be read as a PNG mask: {error}") from None
    if levels.ndim == 2:
        return levels.astype(np.uint16)
    grey, alpha = levels[..., :1], levels[..., 3:]
    if (levels[..., :3] != grey).any():
        raise InputError(f"{example.mask} is in colour. {_SAVE_LABELS}")
    if alpha.size and np.ptp(alpha) and not np.ptp(grey):
        raise InputError(f"{example.mask} has its shapes only in its transparency. {_SAVE_LABELS}")
    return grey[..., 0].astype(np.uint16)
