"""`read_dataset`: tell a dataset's format from its path, and read it."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trtbuild.core.bundle.text import YAML_SUFFIXES
from trtbuild.core.errors import InputError
from trtbuild.core.images.listing import has_image_suffix, image_files, is_hidden
from trtbuild.core.tasks import TASKS
from trtbuild.evaluation.classes import match_classes
from trtbuild.evaluation.coco_json import read_coco
from trtbuild.evaluation.dataset import Annotation, Dataset, Example, ModelInfo, some
from trtbuild.evaluation.dataset_yaml import DatasetYaml
from trtbuild.evaluation.semantic import read_masks
from trtbuild.evaluation.splits import choose_split, dataset_root, subfolders, usual_split
from trtbuild.evaluation.yolo import check_one_split, read_yolo


def read_dataset(
    path: Path,
    model_info: ModelInfo,
    *,
    split: str | None = None,
    images: Path | None = None,
    strict: bool = False,
) -> Dataset:
    """Every label is read and checked here, before the model runs. `strict` keeps those that it cannot find."""
    if not path.exists():
        raise InputError(f"There is no {path}. Give a dataset's YAML, its folder, or COCO JSON.")
    kind = "folder" if path.is_dir() else path.suffix.lower()
    if images and kind != ".json":
        raise InputError("--images is for COCO JSON. Other datasets say where their images are.")
    if split and kind in (".json", ".txt"):
        raise InputError(f"{path} is one split already. Leave out --split.")
    if TASKS[model_info.task].metric == "semantic":
        return _masks(path, model_info, split, strict)
    if not model_info.detector:
        dataset = _class_folders(path, model_info, split)
    elif kind == ".json":
        dataset = read_coco(path, model_info, images)
    elif kind in YAML_SUFFIXES:
        dataset = _described(DatasetYaml.read(path), model_info, split)
    elif kind == ".txt":
        listing = _absolute(path)
        dataset = read_yolo([listing], model_info, _yaml_around(listing.parent, path.name), [])
    elif kind == "folder":
        dataset = _folder(path, model_info, split)
    else:
        raise InputError(f"{path} is not a dataset's YAML, a folder, a .txt list of images or COCO JSON.")
    if not dataset.examples:
        lack = f"There are no images in {path}{f' for the split {split}' if split else ''}."
        raise InputError(" ".join([lack, *dataset.notes]))
    dataset = _settled(dataset, model_info, strict=strict)
    if not any(not x.crowd for example in dataset.examples for x in example.annotations):
        raise InputError(" ".join([f"{path} has no labelled object of the model's classes.", *dataset.notes]))
    return dataset


def _settled(dataset: Dataset, model_info: ModelInfo, *, strict: bool) -> Dataset:
    """Report the labels that have no image, or a class that the model lacks. Only `strict` keeps them."""
    known, notes = len(model_info.names), list(dataset.notes)
    fate = "They count as missed." if strict else "They are not scored: --strict counts them as missed."
    labels = (x.label for example in dataset.examples for x in example.annotations if not x.crowd)
    if lacking := Counter(label for label in labels if label >= known):
        names = some(repr(dataset.names[label]) for label, _ in lacking.most_common())
        notes.append(f"The model has no class named {names}, with {lacking.total()} label(s). {fate}")
    if dataset.orphans:
        count = sum(len(orphan.annotations) for orphan in dataset.orphans)
        files = some((orphan.image.name for orphan in dataset.orphans), 3)
        notes.append(f"There is no image for {files}, with {count} label(s). {fate}")
    if strict:
        return replace(dataset, notes=notes, strict=True)
    examples = [
        replace(example, annotations=[x for x in example.annotations if x.label < known])
        for example in dataset.examples
    ]
    return Dataset([x for x in examples if x.annotations or model_info.detector], model_info.names, notes)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow a link out of the dataset)


def _described(description: DatasetYaml, model_info: ModelInfo, split: str | None) -> Dataset:
    notes: list[str] = []
    return read_yolo(description.sources(split, notes), model_info, description, notes)


def _folder(folder: Path, model_info: ModelInfo, split: str | None) -> Dataset:
    description = DatasetYaml.only(DatasetYaml.all_in(folder))
    if description and (description.has_splits or split in description.settings):
        return _described(description, model_info, split)
    images = _images_in(folder)
    chosen = choose_split(images, split)
    if (roboflow := chosen / "_annotations.coco.json").is_file():
        return read_coco(roboflow, model_info, chosen)
    if chosen == images and not usual_split(_absolute(folder).name):
        check_one_split(chosen)
    chosen = _absolute(chosen)
    return read_yolo([chosen], model_info, description or _yaml_around(chosen, chosen.name), [])


def _masks(path: Path, model_info: ModelInfo, split: str | None, strict: bool) -> Dataset:
    notes: list[str] = []
    if not path.is_dir() and path.suffix.lower() not in YAML_SUFFIXES:
        raise InputError(
            f"A semantic model is scored on PNG masks. Give their dataset's YAML or folder, not {path}."
        )
    description = DatasetYaml.only(DatasetYaml.all_in(path)) if path.is_dir() else DatasetYaml.read(path)
    if description and (description.has_splits or split in description.settings or not path.is_dir()):
        return read_masks(description.sources(split, notes), model_info, description, notes, strict)
    chosen = _absolute(_images_in(choose_split(_images_in(path), split)))
    return read_masks([chosen], model_info, description or _yaml_around(chosen, chosen.name), notes, strict)


def _images_in(folder: Path) -> Path:
    return next((x for x in subfolders(folder) if x.name.lower() == "images"), folder)


def _yaml_around(folder: Path, name: str) -> DatasetYaml | None:
    """One split's folder, or the list `name` in it, still takes its class names from the dataset around it."""
    root = dataset_root(folder)
    for place in (x for x in (folder, *folder.parents) if x.is_relative_to(root)):
        if found := DatasetYaml.all_in(place):
            agree = len({tuple(x.names or ()) for x in found}) == 1
            return found[0] if agree else DatasetYaml.only([x for x in found if x.mentions(name)] or found)
    above = []
    with suppress(InputError):  # those files need not be datasets' at all
        above = DatasetYaml.all_in(root.parent)
    return DatasetYaml.only([x for x in above if x.mentions(root.name)])


def _class_folders(path: Path, model_info: ModelInfo, split: str | None) -> Dataset:
    notes: list[str] = []
    if path.is_dir():
        roots = [path if split is None and _holds_classes(path, model_info) else choose_split(path, split)]
    else:
        roots = DatasetYaml.read(path).sources(split, notes) if path.suffix.lower() in YAML_SUFFIXES else []
    folders = [folder for root in roots if root.is_dir() for folder in subfolders(root)]
    if not folders:
        raise InputError(f"A classifier is scored on a folder for each class, and {path} has none.")
    others = (x for root in roots if root.is_dir() for x in root.iterdir() if not is_hidden(x.name))
    if loose := sorted(x.name for x in others if not x.exists() or (x.is_file() and has_image_suffix(x))):
        notes.append(f"Left out, as images in no class's folder or as broken links: {some(loose, 3)}.")
    names = sorted({folder.name for folder in folders})  # the order in which training numbers them
    classes = match_classes({name: name for name in names}, model_info.names)
    examples = [
        Example(image, [Annotation(classes.labels[folder.name])])
        for folder in folders
        for image in image_files(folder)
    ]
    return Dataset(examples, classes.names, notes + classes.notes)


def _holds_classes(folder: Path, model_info: ModelInfo) -> bool:
    """A class may be called train or test. A split's images are one folder further down."""
    inside = subfolders(folder)
    return not any(map(subfolders, inside)) and any(x.name in model_info.names for x in inside)
