"""Datasets as people have them. Readers never open an image, so the images here are empty files."""

import json

import pytest

from trtbuild import InputError
from trtbuild.evaluation.classes import match_classes
from trtbuild.evaluation.dataset import ModelInfo
from trtbuild.evaluation.formats import read_dataset

LINE = "1 0.5 0.5 0.5 0.25\n"
DOG = [("a.jpg", [(1, (0.25, 0.375, 0.75, 0.625))])]
NAMES = "names: [cat, dog]\n"
FLAT = {"images/a.jpg": "", "labels/a.txt": LINE}
SPLIT = {
    "images/val/a.jpg": "",
    "labels/val/a.txt": LINE,
    "images/train/b.jpg": "",
    "labels/train/b.txt": "0 0 0 1 1",
}
ROBOFLOW = {"valid/images/a.jpg": "", "valid/labels/a.txt": LINE, "train/images/b.jpg": ""}
REORDERED = {"labels/val/a.txt": "0" + LINE[1:]}


@pytest.fixture
def read(tmp_path):
    def read(files, data=".", task="detect", keypoints=0, **options):
        root = tmp_path / "my pets"
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        dataset = read_dataset(root / data, ModelInfo(task, ["cat", "dog"], keypoints), **options)
        return [(x.image.name, [(a.label, a.box) for a in x.annotations]) for x in dataset.examples]

    return read


def coco(file_name="a.jpg", **changes):
    dog = {"image_id": 9, "category_id": 18, "bbox": [0.25, 0.375, 0.5, 0.25], "segmentation": []}
    categories = [{"id": 18, "name": "Dog"}, {"id": 90, "name": "cat"}, {"id": 1, "name": "person"}]
    images = [{"id": 9, "file_name": file_name}]
    return json.dumps({"images": images, "categories": categories, "annotations": [dog | changes]})


@pytest.mark.parametrize(
    "files, data",
    [
        (FLAT, "."),
        (FLAT | {"images/._a.jpg": "", "images/.DS_Store": "", "labels.cache": ""}, "images"),
        ({"a.jpg": "", "a.txt": LINE}, "."),
        (SPLIT, "."),
        (SPLIT, "images/val"),
        (SPLIT | {"val.txt": "./images/val/a.jpg\r\n\r\n"}, "val.txt"),
        (SPLIT | REORDERED | {"classes.txt": "dog\ncat\n"}, "."),
        (SPLIT | REORDERED | {"data.yaml": "val: images/val\nnames: [dog, cat]"}, "."),
        (SPLIT | REORDERED | {"data.yaml": "val: images/val\nnames: [dog, cat]"}, "images/val"),
        ({"images/val2017/a.jpg": "", "labels/val2017/a.txt": LINE, "images/train2017/b.jpg": ""}, "."),
        (ROBOFLOW, "."),
        (ROBOFLOW, "valid"),
        (ROBOFLOW | {"data.yaml": "val: ../valid/images\nnc: 2\n" + NAMES}, "data.yaml"),
        (
            {"annotations/instances_val2017.json": coco(), "val2017/a.jpg": ""},
            "annotations/instances_val2017.json",
        ),
        ({"result.json": coco("C:\\export\\a.jpg", image_id="9"), "images/a.jpg": ""}, "result.json"),
        ({"valid/_annotations.coco.json": coco(), "valid/a.jpg": ""}, "."),
    ],
)
def test_layouts(read, files, data):
    assert read(files, data) == DOG


@pytest.mark.parametrize(
    "text",
    [
        "val: images/val\nnames:\n  1: dog\n  0: cat\n",
        "\ufeffval: .\\images\\val\r\ntest:\r\n" + NAMES,
        "path: /content/drive/pets\nval: images/val\n" + NAMES,
        "path: ../my pets\nval: [images/val, list.txt]\n" + NAMES,
        "val: D:\\work\\pets\\images\\val\n" + NAMES,
        "valid: list.txt\nnames: [no, 007]\n",
        "val: images/val\nnc: 2\n",
    ],
)
def test_yaml(read, text):
    assert read(SPLIT | {"pets.yml": text, "list.txt": "/old/images/val/a.jpg"}, "pets.yml") == DOG


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\r\n1 0.5 0.5 0.5 0.25\r\n\r\n",
        LINE.encode("utf-16"),
        "# a comment\n 1.0\t.5  5e-1 0.5 0.25 # another",
        "1 0.5 0.5 0.5 0.25 0.87",
        "1 0.25 0.375 0.75 0.375 0.5 0.625",
        "1 0.25 0.375 0.75 0.375 0.5 0.625 0.87",
        LINE * 2,
    ],
)
def test_label_files(read, text):
    assert read(FLAT | {"labels/a.txt": text}) == DOG


def test_keypoints_are_not_a_polygon_to_a_detector(read):
    files = {"labels/a.txt": LINE.strip() + " 0 0 1 1", "data.yaml": "val: images\nkpt_shape: [2, 2]"}
    assert read(FLAT | files) == DOG


def test_a_picture_with_no_labels_is_background(read):
    files = FLAT | {"images/b.PNG": "", "images/c.jpg": "", "labels/c.txt": ""}
    assert read(files) == [*DOG, ("b.PNG", []), ("c.jpg", [])]


def test_split_and_images_choose_the_pictures(read, tmp_path):
    assert [name for name, _ in read(SPLIT, split="train")] == ["b.jpg"]
    assert read({"x.json": coco()}, "x.json", images=tmp_path / "my pets/images/val") == DOG


def test_download_is_never_run(read, tmp_path):
    script = f"val: images/val\ndownload: |\n  open({str(tmp_path / 'ran')!r}, 'w')\n"
    with pytest.raises(InputError, match="nothing is downloaded"):
        read({"data.yaml": script + NAMES})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "line, model_info, message",
    [
        ("dog 0.5 0.5 0.1 0.1", {}, "'dog' is not a number"),
        ("1 0,5 0,5 0,1 0,1", {}, "'0,5' is not a number"),
        ("1 nan 0.5 0.1 0.1", {}, "'nan' is not a number"),
        ("2 0.5 0.5 0.1 0.1", {}, "from 0 to 1"),
        ("0.5 0.5 0.1 0.1 1", {}, "not a whole number"),
        ("1 0.5 0.5 0.1", {}, "at least 4"),
        ("1 320 240 50 50", {}, "Divide pixels"),
        ("1 0.5 0.5 -0.1 0.1", {}, "negative side"),
        ("1 0.5 0.5 0.1 0.1 0.7", {"task": "obb"}, "four corners"),
        ("1 0.5 0.5 0.1 0.1 0 0 2", {"task": "pose", "keypoints": 17}, "need 34 or 51"),
    ],
)
def test_a_bad_label_names_its_file_and_line(read, line, model_info, message):
    with pytest.raises(InputError, match=rf"a\.txt, line 3: .*{message}"):
        read(FLAT | {"labels/a.txt": f"{LINE}\n{line}"}, **model_info)


@pytest.mark.parametrize(
    "files, data, options, message",
    [
        (FLAT, "missing", {}, "There is no"),
        (FLAT, "images/a.jpg", {}, "is not a dataset's YAML"),
        (FLAT, ".", {"split": "test"}, "leave out --split"),
        (FLAT, ".", {"images": "x"}, "--images is for COCO"),
        (FLAT, "images", {"task": "classify"}, "a folder for each class"),
        ({"images/train/a.jpg": ""}, ".", {}, "Choose one of train"),
        ({"images/a.jpg": ""}, ".", {}, "No image has a label file"),
        ({"images/notes.md": ""}, ".", {}, "no images"),
        (FLAT | {"labels/a.txt": ""}, ".", {}, "no labelled object"),
        (FLAT | {"data.yaml": "train: images"}, ".", {}, "no split `val`"),
        (FLAT | {"data.yaml": "val: images\nnames: [a\nb: c"}, ".", {}, "line 3: this is not valid YAML"),
        (FLAT | {"data.yaml": "val: images\nnc: 3\n" + NAMES}, ".", {}, "`nc` is 3"),
        (FLAT | {"data.yaml": "val: images\nnames: {1: a, 2: b}"}, ".", {}, "from 0 to 1"),
        (FLAT | {"data.yaml": "val: images\nnames: [a, b, c]"}, ".", {}, "None of the dataset's 3 classes"),
        (FLAT | {"data.yaml": "val: images\nnames: [é]".encode("cp1252")}, ".", {}, "line 2: .* UTF-8"),
        ({"x.json": coco()}, "x.json", {}, "a.jpg. Give the folder .* --images"),
        ({"x.json": coco()}, "x.json", {"split": "val"}, "one split already"),
        ({"x.json": "[]"}, "x.json", {}, "not COCO annotations"),
        ({"x.json": coco(bbox=[0, 0, -1, 1])}, "x.json", {}, r"annotations\.0\.bbox\.2"),
        ({"x.json": coco(category_id=3)}, "x.json", {}, r"annotations\.0: the category_id 3"),
        ({"x.json": coco(image_id=3)}, "x.json", {}, r"annotations\.0: the image_id 3"),
        (
            {"x.json": coco(segmentation={"size": [4, 4], "counts": "5"})},
            "x.json",
            {"task": "segment"},
            "run lengths",
        ),
    ],
)
def test_refusals(read, files, data, options, message):
    with pytest.raises(InputError, match=message):
        read(files, data, **options)


@pytest.mark.parametrize(
    "theirs, ours, labels, note",
    [
        (["Hard_Hat", "car"], ["car", "bus", "hard hat"], {0: 2, 1: 0}, None),
        (["crane", "crane"], ["crane", "crane"], {0: 0, 1: 1}, None),
        (["cat", "dog"], ["0", "1"], {0: 0, 1: 1}, "by order"),
        (["car", "motorbike"], ["car", "motorcycle"], {0: 0, 1: 1}, "'motorbike' as 'motorcycle'"),
        (["motorbike", "car"], ["car", "motorcycle"], {1: 0, 0: 2}, None),
    ],
)
def test_classes_match_by_name_and_then_by_order(theirs, ours, labels, note):
    found = match_classes(dict(enumerate(theirs)), ours)
    assert found.labels == labels
    assert note in found.notes[0] if note else not found.notes


def test_roboflows_parent_category_takes_no_place_in_the_order(read):
    categories = [{"id": 0, "name": "pets", "supercategory": "none"}]
    categories += [
        {"id": id, "name": name, "supercategory": "pets"} for id, name in ((2, "chien"), (1, "chat"))
    ]
    document = json.loads(coco(category_id=2)) | {"categories": categories}
    assert read({"x.json": json.dumps(document), "a.jpg": ""}, "x.json") == DOG


@pytest.mark.parametrize("split", ["", "val/"])
def test_a_class_may_have_a_splits_name(split, tmp_path):
    names = ["car", "train", "val"]
    for name in names:
        (tmp_path / f"{split}{name}").mkdir(parents=True)
        (tmp_path / f"{split}{name}/a.jpg").touch()
    dataset = read_dataset(tmp_path, ModelInfo("classify", names, 0))
    assert [x.annotations[0].label for x in dataset.examples] == [0, 1, 2]
