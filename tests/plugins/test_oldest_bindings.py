"""TensorRT 10.8's real bindings, which misread lists under NumPy 2. `make test` installs them apart."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import trtbuild_plugins
from tests.plugins.test_registry import OPERATORS

FOLDER = Path(sys.prefix) / "oldest-lean"
# In a process of its own, because the module has the same name in every release.
SCRIPT = """
import pickle, sys
import numpy as np, tensorrt_lean_bindings as trt
from trtbuild_plugins import fields, register

def create(name, collection):
    creator = trt.get_plugin_registry().get_creator(name, "1", "trtbuild")
    return trt.IPluginCreatorV3One.create_plugin(creator, name, collection, trt.TensorRTPhase.RUNTIME)

def round_trip(operator):
    collection, borrowed = fields.to_fields(trt, operator)
    first = create(type(operator).__name__, collection)
    return create(first.plugin_name, first.get_fields_to_serialize()).operator

register(trt)
operators = [round_trip(operator) for operator in pickle.load(sys.stdin.buffer)]
strides = np.array([2, 3], np.int64)
whole = [trt.PluginField(name, strides, trt.PluginFieldType.INT64) for name in ("strides", "rates")]
pickle.dump((trt.__version__, operators, create("Dilation2D", trt.PluginFieldCollection(whole))), sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def child():
    if not FOLDER.is_dir():
        pytest.skip("the oldest lean runtime is not installed: make install")
    path = os.pathsep.join(map(str, [FOLDER, Path(trtbuild_plugins.__file__).parents[1]]))
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        input=pickle.dumps(OPERATORS),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert done.returncode == 0, done.stderr.decode()
    return done


def test_every_attribute_comes_back(child):
    version, operators, _ = pickle.loads(child.stdout)
    assert (version, operators) == ("10.8.0.43", OPERATORS)


def test_a_list_in_one_field_is_refused_with_the_version(child):
    assert pickle.loads(child.stdout)[2] is None
    assert "TensorRT 10.8.0.43 misreads the list strides of Dilation2D" in child.stderr.decode()
