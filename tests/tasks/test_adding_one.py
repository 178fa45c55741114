"""A new task is one module and one entry in the table. The tests add two to a copy of the source, and run that."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from tests.support.manual import examples

ROOT = Path(__file__).parents[2]
RANGING = """
import numpy as np

from .detect import Detect
from .fields import Column, Field


class Ranging(Detect):
    name, extra = "ranging", "distances"
    fields = (
        Column("distances", float, key="distance", digits=1),
        Field("ground", list[list[int]], dtype=np.uint8),
    )
"""
CLIENT = """
import json, sys

sys.modules.update(dict.fromkeys(["trtbuild", "torch", "cv2", "faster_coco_eval"]))  # so they do not import
from trtbuild_client import Result

gazed, ranged, segmented = map(Result.from_dict, json.load(sys.stdin))
arrays = gazed.gaze, ranged.distances, ranged.ground, segmented.masks
assert ranged.gaze is None and len(gazed) == 0
print(json.dumps([[x.dtype.name, x.tolist()] for x in arrays]))
"""


def run(arguments, first, given=None):
    """A Python process that looks for packages in `first` before it looks in this checkout."""
    path = os.pathsep.join(map(str, [first, ROOT, ROOT / "api", ROOT / "plugins"]))
    done = subprocess.run(
        [sys.executable, *arguments],
        input=json.dumps(given),
        env=os.environ | {"PYTHONPATH": path},
        cwd=first,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    tasks = shutil.copytree(ROOT / "trtbuild", root / "trtbuild") / "core/tasks"
    module, entry = examples("development.md", "Adding a task")
    (tasks / "gaze.py").write_text(module)
    (tasks / "ranging.py").write_text(RANGING)
    table = (tasks / "table.py").read_text().replace("Classify()", f"Classify(), {entry.strip()}, Ranging()")
    (tasks / "table.py").write_text("from .gaze import Gaze\nfrom .ranging import Ranging\n" + table)
    return root


@pytest.fixture(scope="module")
def seen(checkout):
    return run(["-m", "tests.tasks.with_added_tasks"], checkout)


def test_the_manuals_task_builds_is_verified_and_predicts(seen):
    assert (seen["task"], seen["verification"]) == ("gaze", "passed")
    assert np.std(seen["output"]) > 0
    assert set(seen["gazed"]) == {"width", "height", "detections", "gaze"}
    np.testing.assert_allclose(seen["gazed"]["gaze"], seen["output"], atol=1e-4)


def test_a_column_stays_with_its_box_and_a_map_stays_whole(seen):
    assert [row["distance"] for row in seen["ranged"]["detections"]] == [1.5, 2.5]
    assert seen["filtered"] == seen["ranged"] | {"detections": seen["ranged"]["detections"][1:]}
    assert [(row["box"][0], row["distance"]) for row in seen["tiled"]["detections"]] == [(2, 20), (90, 31)]
    assert seen["tiled"]["ground"] == [[1, 2], [3, 4]]


def test_their_fields_come_back_from_json(seen):
    assert seen["read back"] == [seen["gazed"], seen["ranged"]]


def test_their_fields_are_in_the_schema(seen):
    schema = seen["schema"]
    assert "vector" in schema["$defs"]["ImageResult"]["properties"]["gaze"]["description"]
    assert "distance" in schema["$defs"]["Detection"]["properties"]
    answer = {"engine_id": "a", "device": "cpu"}
    jsonschema.validate(answer | {"results": [seen["gazed"], seen["ranged"]]}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(answer | {"results": [seen["ranged"] | {"ground": [0.5]}]}, schema)


def test_the_clients_wheel_has_their_fields_and_needs_no_trtbuild(checkout, seen, tmp_path):
    project = tomllib.loads((ROOT / "client/pyproject.toml").read_text())
    links = shutil.ignore_patterns("_core", "records")
    shutil.copytree(ROOT / "client/trtbuild_client", tmp_path / "trtbuild_client", ignore=links)
    for name, target in project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].items():
        source = (checkout if name.startswith("../trtbuild/") else ROOT) / name.removeprefix("../")
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / target)
    row = {
        "box": [0, 0, 1, 2],
        "score": 1,
        "label": 0,
        "name": "a",
        "mask": {"size": [2, 2], "counts": "022"},
    }
    records = [seen["gazed"], seen["ranged"], {"width": 2, "height": 2, "detections": [row]}]
    assert run(["-c", CLIENT], tmp_path, records) == [
        ["float32", np.float32(seen["gazed"]["gaze"]).tolist()],
        ["float32", [1.5, 2.5]],
        ["uint8", [[1, 2], [3, 4]]],
        ["bool", [[[True, False], [True, False]]]],
    ]
