"""The client's types against the library's and the server's."""

import dataclasses
import inspect
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

import trtbuild
import trtbuild_client as tc
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.tensors import DATATYPES
from trtbuild.core.images.runs import Runs
from trtbuild_api.service import schemas
from trtbuild_client import records, schema_base, tensors

ROWS = {
    "boxes": np.array([[1, 2, 3, 4], [0, 1, 4, 2.5]], np.float32),
    "scores": np.array([0.75, 0.5], np.float32),
    "labels": np.array([1, 0], np.int32),
}
TASKS = {
    "detect": {"notes": ("Only the first frame was read.",)},
    "segment": {"_masks": Runs([np.array([2, 5, 9, 11]), np.array([0, 3])], 4, 6)},
    "pose": {"keypoints": np.arange(12, dtype=np.float32).reshape(2, 2, 3)},
    "obb": {"angles": np.array([0.5, -0.25], np.float32)},
    "classify": {"boxes": np.empty((0, 4), np.float32), "probabilities": np.array([0.5, 0.75], np.float32)},
    "tracked": {"track_ids": np.array([7, -1]), "frame": 3, "time": 0.1, "dropped": 0},
    "empty": {name: column[:0] for name, column in ROWS.items()},
}


@pytest.mark.parametrize("task", TASKS)
def test_a_result_has_the_librarys_fields(task):
    own = trtbuild.Result(**ROWS | TASKS[task], class_names=("a", "b"), width=6, height=4, device="cpu")
    sent = json.loads(json.dumps(own.to_dict()))
    result = tc.Result.from_dict(sent, device="cpu")
    fields = {field.name for field in dataclasses.fields(own) if not field.name.startswith("_")}
    for name in (fields | {"names", "masks", "corners"}) - {"class_names"}:
        got, expected = getattr(result, name), getattr(own, name)
        if isinstance(expected, np.ndarray):
            np.testing.assert_allclose(got, expected, atol=1e-3, strict=True, err_msg=name)
        else:
            assert got == expected, name
    assert len(result) == len(own) and result.to_dict() == own.to_dict()


def test_the_client_opens_what_the_servers_records_close():
    move = {
        "previous_build_id": None,
        "refused": False,
        "changes": [{"what": "later", "message": "", "cost": 3}],
    }
    assert records.Move(**move).model_dump(exclude_unset=True) == move
    with pytest.raises(ValueError, match="what"):
        schemas.Move(**move)
    assert set(schema_base.Manifest.model_fields) <= {*Manifest.model_fields, *Manifest.model_computed_fields}


@pytest.mark.parametrize("dtype", DATATYPES)
def test_datatypes_are_the_servers(dtype):
    body, headers = tensors.encode({"x": np.ones((), dtype)}, [])
    (sent,) = json.loads(body[: int(headers[tensors.HEADER_LENGTH])])["inputs"]
    assert (sent["datatype"], sent["shape"]) == (DATATYPES[dtype], [])


def test_the_two_clients_have_the_same_methods():
    def methods(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(x).parameters for name, x in found if not name.startswith("_")}

    assert methods(tc.Client) == methods(tc.AsyncClient)
    assert methods(tc.Stream) == methods(tc.AsyncStream)


def test_the_version_is_the_librarys():
    project = tomllib.loads((Path(__file__).parents[2] / "client/pyproject.toml").read_text())["project"]
    assert project["version"] == trtbuild.__version__
