"""A dataset is scored by its own images, names and labels, and whatever is left out is said."""

import json

import numpy as np
import pytest

from tests.support import shapes
from tests.support.outputs import NAMES, PICTURE, model_for
from trtbuild import InputError
from trtbuild.evaluation.dataset import ModelInfo
from trtbuild.evaluation.formats import read_dataset
from trtbuild.evaluation.scoring import score

BOX = " 0.5 0.5 0.5 0.25\n"
PETS = ModelInfo("detect", ["cat", "dog"])
DOG_FIRST = "names: [dog, cat]\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def labelled(*images):
    """Each has one object of the dataset's class 0."""
    labels = {"labels/".join(x.rsplit("images/", 1)).replace(".jpg", ".txt"): "0" + BOX for x in images}
    return dict.fromkeys(images, "") | labels


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(files, data=".", cwd=".", **options):
        write(tmp_path / "work", files)
        monkeypatch.chdir(tmp_path / "work" / cwd)
        return read_dataset(tmp_path / "work" / data, PETS, **options)

    return read


def found(dataset):
    return {x.image.stem: [dataset.names[a.label] for a in x.annotations] for x in dataset.examples}


def roboflow(folder, image):
    text = "train: ../train/images\nval: ../valid/images\n" + DOG_FIRST
    images = labelled(f"{folder}/valid/images/{image}.jpg", f"{folder}/train/images/t.jpg")
    return images | {f"{folder}/data.yaml": text}


FLAT = labelled("images/own.jpg")
CVAT = labelled("obj_train_data/t.jpg", "obj_valid_data/own.jpg") | {"obj.names": "dog\ncat"}
OWN = {
    "darknet": (labelled("valid/own.jpg", "train/t.jpg") | {"valid/_darknet.labels": "dog\ncat"}, "."),
    "any .names": (FLAT | {"pets.names": "dog\r\ncat\r\n"}, "."),
    "names above": (labelled("obj/own.jpg") | {"obj.names": "dog\ncat"}, "obj"),
    "only yaml": (FLAT | {"site.yaml": "val: images\n" + DOG_FIRST, "args.yaml": "val: true"}, "."),
    "only yaml, from a split": (FLAT | {"site.yaml": "val: images\n" + DOG_FIRST}, "images"),
    "yaml with no splits": (FLAT | {"site.yml": DOG_FIRST}, "."),
    "names in a file": (FLAT | {"data.yaml": "val: images\nnames: n.txt", "n.txt": "dog\ncat"}, "."),
    "inner export": (roboflow(".", "other") | roboflow("inner", "own"), "inner/data.yaml"),
    "outer export": (roboflow(".", "own") | roboflow("valid/images/inner", "other"), "."),
    "path from a Mac": (
        labelled("data/images/val/own.jpg")
        | {"a.yaml": "path: /Users/a/data\nval: images/val\n" + DOG_FIRST},
        "a.yaml",
    ),
    "path from Windows": (
        labelled("data/val/own.jpg") | {"a.yaml": "path: C:\\Users\\a\\data\nval: val\n" + DOG_FIRST},
        "a.yaml",
    ),
    "split from a Mac": (labelled("val/own.jpg") | {"a.yaml": "val: /Users/a/val\n" + DOG_FIRST}, "a.yaml"),
    "path from the working folder": (
        labelled("sets/pets/val/own.jpg") | {"a/b/c.yaml": "path: sets/pets\nval: val\n" + DOG_FIRST},
        "a/b/c.yaml",
    ),
    "split from the working folder": (
        labelled("sets/pets/val/own.jpg") | {"cfg/c.yaml": "val: sets/pets/val\n" + DOG_FIRST},
        "cfg/c.yaml",
    ),
    "yaml in a subfolder": (
        labelled("valid/images/own.jpg") | {"cfg/c.yaml": "val: ../valid/images\n" + DOG_FIRST},
        "cfg/c.yaml",
    ),
    "CVAT": (CVAT, "."),
    "CVAT with one split": (labelled("obj_train_data/own.jpg") | {"obj.names": "dog\ncat"}, "."),
    "CVAT's keys": (
        labelled("images/Validation/own.jpg", "images/Train/t.jpg")
        | {"Validation.txt": "data/images/Validation/own.jpg"}
        | {"data.yaml": "Train: Train.txt\nValidation: Validation.txt\npath: .\n" + DOG_FIRST},
        ".",
    ),
}


@pytest.mark.parametrize("case", OWN)
def test_the_datasets_own_images_and_names_are_used(case, read):
    dataset = read(*OWN[case])
    assert found(dataset) == {"own": ["dog"]}
    assert not any("no image" in note or "no class names" in note for note in dataset.notes)


def test_cvats_other_split_can_be_chosen(read):
    assert found(read(CVAT, split="train")) == {"t": ["dog"]}


@pytest.mark.parametrize(
    "text", ["val: images/valid", "train: images/val\nval: images/valid", "path: data\nval: images/valid"]
)
@pytest.mark.parametrize("own", ["own", "other/own"])
def test_a_mistyped_split_is_never_the_working_folders(text, own, read):
    files = labelled(f"{own}/images/val/a.jpg", "other/images/valid/b.jpg", "other/data/images/valid/c.jpg")
    with pytest.raises(InputError, match=r"`val` names images/valid, and there is no .*own/images/valid"):
        read(files | {f"{own}/data.yaml": text}, f"{own}/data.yaml", cwd="other")


def test_an_inner_export_does_not_borrow_the_split_that_it_lacks(read):
    inner = {name: x for name, x in roboflow("inner", "own").items() if "valid/" not in name}
    with pytest.raises(InputError, match=r"`val` names \.\./valid/images"):
        read(roboflow(".", "other") | inner, "inner")


@pytest.mark.parametrize("outer", [{"data.yaml": "val: images\n" + DOG_FIRST}, {"classes.txt": "dog\ncat"}])
def test_the_models_own_indices_are_said_and_no_outer_names_are_used(outer, read):
    dataset = read(outer | labelled("images/other.jpg", "inner/images/own.jpg"), "inner")
    assert found(dataset) == {"own": ["cat"]}
    assert "taken as the model's own labels" in dataset.notes[0]


@pytest.mark.parametrize(
    "files, message",
    [
        (FLAT | {"a.yaml": DOG_FIRST, "b.yaml": DOG_FIRST}, "several datasets' YAML files: a.yaml, b.yaml"),
        (FLAT | {"a.names": "cat\ndog", "b.names": "dog\ncat"}, "class names that differ"),
        (FLAT | {"data.yaml": "val: images\nnames:\n  0: cat\n  0: dog"}, "line 3: .* '0' appears twice"),
        (
            FLAT | labelled("pets/images/b.jpg") | {"data.yaml": "path: /old/pets\nval: images"},
            "both .*work and .*pets have the splits",
        ),
        (FLAT | {"data.yaml": "path:\xa0.\nval: images"}, "Line 1 has a no-break space"),
        (roboflow("export", "a"), "holds several splits: export/train, export/valid"),
    ],
)
def test_what_is_ambiguous_is_refused(files, message, read):
    with pytest.raises(InputError, match=message):
        read(files)


def test_another_splits_labels_do_not_lack_an_image(read):
    files = {"val/a.jpg": "", "train/b.jpg": "", "labels/a.txt": "0" + BOX, "labels/b.txt": "0" + BOX}
    dataset = read(files | {"labels/gone.txt": "1" + BOX, "labels/README.txt": "Hello"}, strict=True)
    assert [x.image.name for x in dataset.orphans] == ["gone.txt"]


# What `model_for` finds as its cat, in shares of the image.
CAT = {
    "detect": f"0 0.25 0.5 {1 / 3} 0.5",
    "segment": f"0 {1 / 12} 0.25 0.25 0.25 0.25 0.75 {1 / 12} 0.75",
    "pose": f"0 0.25 0.5 {1 / 3} 0.5" + " 0 0 0" * 5 + f" {1 / 6} 0.5 2" + " 0 0 0" * 11,
}


def scored(task, bundle, data, strict):
    model_info = ModelInfo(task, NAMES, 17 if task == "pose" else 0)
    return score(model_for(task, bundle).predict, read_dataset(data, model_info, strict=strict), model_info)


@pytest.mark.parametrize("task", CAT)
def test_strict_counts_what_the_model_cannot_find_as_missed(task, bundle, tmp_path):
    cat, unicorn = CAT[task], "1" + CAT[task][1:]
    files = {"images/a.png": shapes.encode(PICTURE), "labels/a.txt": f"{cat}\n{unicorn}"}
    files |= {"labels/gone.txt": cat, "images/b.heic": b"\0\0\0\x18ftypheic", "labels/b.txt": cat}
    write(tmp_path, files | {"classes.txt": "cat\nunicorn"})
    lenient, strict = (scored(task, bundle, tmp_path, strict) for strict in (False, True))
    for report in (lenient, strict):
        assert "no class named 'unicorn', with 1 label(s)" in report.notes[0]
        assert "no image for gone.txt, with 1 label(s)" in report.notes[1]
        assert ["b.heic is HEIC" in reason for reason in report.skipped] == [True]
    kind = list(strict.scores)[-1]
    assert kind == {"detect": "box", "segment": "mask", "pose": "keypoint"}[task]
    rows = [
        [(x["name"], x["objects"], x["map50"]) for x in r.metrics()[kind]["classes"]]
        for r in (lenient, strict)
    ]
    # One cat in three is 34 of the 101 recalls.
    assert rows == [[("cat", 1, pytest.approx(1))], [("cat", 3, pytest.approx(34 / 101)), ("unicorn", 1, 0)]]


def test_strict_with_coco_labels(bundle, tmp_path):
    boxes = [{"image_id": 1, "category_id": label, "bbox": [25, 25, 100, 50]} for label in (1, 2)]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "unicorn"}]
    document = {"images": [{"id": 1, "file_name": "a.png"}], "categories": categories, "annotations": boxes}
    write(tmp_path, {"a.png": shapes.encode(PICTURE), "a.json": json.dumps(document)})
    figures = [scored("detect", bundle, tmp_path / "a.json", x).scores["box"].map50 for x in (False, True)]
    np.testing.assert_allclose(figures, [1, 0.5])


def test_strict_with_a_classifier(bundle, tmp_path):
    image = shapes.encode(PICTURE)
    write(tmp_path, {"dog/a.png": image, "dog/b.png": "", "unicorn/a.png": image, "loose.png": image})
    lenient, strict = (scored("classify", bundle, tmp_path, strict) for strict in (False, True))
    assert [report.metrics()["accuracy"]["top5"] for report in (lenient, strict)] == [1, 1 / 3]
    assert "loose.png" in lenient.notes[0]
