"""The manual's new task is one module and one entry in the table."""

import numpy as np

import trtbuild
from tests.support import shapes
from tests.support.manual import examples
from trtbuild.builder.architectures.yolo.heads import HEADS
from trtbuild.core.tasks import TASKS


def pooled(g, levels, strides, head):
    g.skip(head)
    vector = g.op("reduce_mean", g.reshape(levels[0], 0, 0, -1), axis=2)
    g.taps = {"class_logits": vector}
    return {"embedding": vector}


def test_it_builds_is_verified_and_predicts(monkeypatch):
    module, entry = examples("development.md", "Adding a task")
    names = {"__name__": __name__}
    exec(module, names)
    task = eval(entry, names)
    monkeypatch.setitem(TASKS, task.name, task)
    monkeypatch.setitem(HEADS, "Detect", pooled)

    bundle = trtbuild.build(shapes.WEIGHTS, size=64)
    assert (bundle.manifest.task, bundle.manifest.verification.status) == ("embed", "passed")
    picture = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with trtbuild.load(bundle, "cpu") as model:
        (result,) = model.predict(picture)
        (expected,) = model.infer({"images": np.float32(picture.transpose(2, 0, 1)[None] / 255)})["embedding"]
    assert isinstance(result, trtbuild.Result)
    assert expected.std() > 0
    np.testing.assert_allclose(result.filter(conf=0.5).to_dict()["embedding"], expected, atol=1e-4)
    np.testing.assert_array_equal(result.draw(picture), picture)
