"""A dataset with a YOLO label file for each image."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trtbuild.core.bundle.text import read_names
from trtbuild.core.errors import InputError
from trtbuild.core.images.listing import files_under, image_files, is_hidden
from trtbuild.evaluation.classes import match_classes
from trtbuild.evaluation.dataset import Dataset, Example, ModelInfo, some
from trtbuild.evaluation.dataset_yaml import DatasetYaml, listed_images
from trtbuild.evaluation.splits import dataset_root, holds_dataset, usual_split
from trtbuild.evaluation.yolo_labels import LabelFormat


def read_yolo(
    sources: Sequence[Path], model_info: ModelInfo, description: DatasetYaml | None, notes: list[str]
) -> Dataset:
    """Each source is a folder of images, or a list of them. `notes` are those so far."""
    roots = [description.root] if description else []
    folders = [source for source in sources if source.is_dir()]
    found = []
    for source in sources:
        found += image_files(source) if source in folders else listed_images(source, roots)
    nested = _other_datasets(folders, found)
    if nested:
        notes.append(
            f"Left out, as datasets with their own class names: {some(nested, 3)}. Score each alone."
        )
    if not (images := [x for x in dict.fromkeys(found) if not _is_in(x, nested)]):
        return Dataset([], model_info.names, notes)
    files = list(map(_label_file, images))
    if not any(files):
        raise InputError(
            f"No image has a label file: {images[0]} would have {_label_places(images[0])[0]}. "
            "For COCO labels, give the JSON file."
        )
    labels = next(filter(None, files)).parent
    names = (description and description.names) or _listed_names(labels, sources[0], notes)
    if not names:
        notes.append(
            "The dataset has no class names, so its numbers are taken as the model's own labels. "
            "If they differ, list the names in classes.txt or data.yaml."
        )
    classes = match_classes(dict(enumerate(names or model_info.names)), model_info.names)
    keypoints = (description and description.keypoints) or model_info.keypoints
    if model_info.keypoints not in (0, keypoints):
        raise InputError(f"The dataset has {keypoints} keypoints, and the model has {model_info.keypoints}.")
    form = LabelFormat(classes.labels, model_info.overlap == "rotated", keypoints)
    if unlabelled := [image.name for image, file in zip(images, files, strict=True) if not file]:
        notes.append(f"Images with no label file count as background: {some(unlabelled, 3)}.")
    examples = [Example(x, form.read(file) if file else []) for x, file in zip(images, files, strict=True)]
    orphans = []
    for file in _unclaimed(folders, found, nested):
        with suppress(InputError):  # a read-me, or a list of images
            if annotations := form.read(file):
                orphans.append(Example(file, annotations))
    return Dataset(examples, classes.names, [*notes, *classes.notes], orphans)


def check_one_split(folder: Path) -> None:
    """Splits that lie deeper than they are looked for would be scored together."""
    inside = {x for image in image_files(folder) for x in image.relative_to(folder).parents}
    splits = sorted(x for x in inside if usual_split(x.name))
    if len({usual_split(x.name) for x in splits}) > 1:
        raise InputError(
            f"{folder} holds several splits: {some(splits)}. Give the folder of one dataset or split."
        )


def _is_in(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _other_datasets(folders: Sequence[Path], images: Sequence[Path]) -> list[Path]:
    """An export that was unzipped among the images."""
    above = {x for parent in {image.parent for image in images} for x in (parent, *parent.parents)}
    inside = sorted(x for x in above.difference(folders) if _is_in(x, folders))
    return [x for x in inside if holds_dataset(x) and (DatasetYaml.all_in(x) or _name_lists(x))]


def _label_places(image: Path) -> list[Path]:
    """Under `labels` in place of the last `images`, or beside the image."""
    beside = image.with_suffix(".txt")
    images = next((folder for folder in beside.parents if folder.name.lower() == "images"), None)
    if images is None:
        return [beside, beside.parent.parent / "labels" / beside.name]
    return [*(images.with_name(x) / beside.relative_to(images) for x in ("labels", "Labels")), beside]


def _label_file(image: Path) -> Path | None:
    places = (place.with_suffix(suffix) for place in _label_places(image) for suffix in (".txt", ".TXT"))
    return next((place for place in places if place.is_file()), None)


def _unclaimed(folders: Sequence[Path], images: Sequence[Path], nested: Sequence[Path]) -> Iterator[Path]:
    """Text files where the folders' labels go, which belong to no image. A list chooses its images, so has none."""
    claimed = {place for image in images for place in _label_places(image)}
    seen: set[str] = set()
    for folder in folders:
        for place in (x.parent for x in _label_places(folder / "any.jpg") if x.parent.is_dir()):
            if (real := os.path.realpath(place).casefold()) in seen:
                continue
            seen.add(real)
            if place == folder.parent / "labels" and folder.name.lower() != "images":  # other splits share it
                claimed.update(x for image in image_files(folder.parent) for x in _label_places(image))
            for file in files_under(place):
                if file.suffix.lower() == ".txt" and file.with_suffix(".txt") not in claimed:
                    claimed.add(file.with_suffix(".txt"))
                    if not _is_in(file, nested):
                        yield file


def _name_lists(folder: Path) -> list[Path]:
    def is_list(name: str) -> bool:
        return name in ("classes.txt", "_classes.txt") or name.endswith((".names", ".labels"))

    return sorted(
        x for x in folder.glob("*") if is_list(x.name.lower()) and not is_hidden(x.name) and x.is_file()
    )


def _listed_names(labels: Path, source: Path, notes: list[str]) -> list[str] | None:
    """The nearest list within the dataset. Darknet keeps it one folder above."""
    root = dataset_root(labels)
    if source.is_dir() and labels.is_relative_to(source):
        root = min(root, dataset_root(source), key=lambda folder: len(folder.parts))
    inside = [x for x in (labels, *labels.parents) if x.is_relative_to(root)]
    inside.append(source if source.is_dir() else source.parent)
    for folder in [*inside, root.parent]:
        if not (files := _name_lists(folder)) or (folder not in inside and holds_dataset(folder)):
            continue
        names, *others = map(read_names, files)
        if any(other != names for other in others):
            raise InputError(
                f"{folder} has lists of class names that differ: {some(x.name for x in files)}. Keep one."
            )
        if folder not in inside:
            notes.append(f"The class names are taken from {files[0]}.")
        return names
    return None
