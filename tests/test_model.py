import numpy as np
import pytest
import torch

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_finds, assert_same, rows
from tests.support.networks import read_back_model
from trtbuild.runtime.device import gpu


def test_finds_the_drawn_shapes_from_a_path_bytes_or_an_array(model, tmp_path):
    picture, boxes, labels = shapes.scene(0)
    (tmp_path / "a.png").write_bytes(shapes.encode(picture))
    results = model.predict([tmp_path / "a.png", str(tmp_path / "a.png"), shapes.encode(picture), picture])
    assert len(results) == 4
    for result in results:
        assert_finds(rows(result), boxes, labels)
        assert (result.width, result.height, result.device) == (260, 200, "cpu")
        assert sorted(result.names) == sorted(shapes.NAMES[label] for label in labels)


@pytest.mark.parametrize("count", [2, 4, 5])
def test_each_result_in_a_batch_equals_its_image_alone(count, bundle, model):
    pictures = [
        np.zeros((90, 90, 3), np.uint8),
        *(shapes.scene(seed, 150 + 20 * seed)[0] for seed in range(count - 1)),
    ]
    with read_back_model(bundle) as network:
        for candidate in (model, network):
            blank, *together = candidate.predict(pictures)
            assert len(blank) == 0
            for result, picture in zip(together, pictures[1:], strict=True):
                assert_same(rows(result), rows(candidate.predict(picture)[0]))


@pytest.mark.parametrize("shape", [(1, 1), (8, 4000), (4000, 8), (97, 211)])
def test_boxes_lie_inside_odd_pictures(shape):
    built = trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, conf=0, verify=False)
    (result,) = trtbuild.load(built, "cpu").predict(np.full((*shape, 3), 200, np.uint8))
    assert len(result) > 0
    assert ((result.boxes >= 0) & (result.boxes <= shape[::-1] * 2)).all()


def test_infer_pads_with_zeros_and_takes_torch(model):
    picture = shapes.scene(0, 160, 160)[0]
    outputs = model.infer({"images": torch.from_numpy(picture).permute(2, 0, 1)[None] / 255})
    count = outputs["num_dets"].item()
    assert count == len(model.predict(picture)[0]) > 0
    assert not any(outputs[name][0, count:].any() for name in ("bboxes", "scores", "labels"))


def test_infer_lists_what_does_not_fit(model):
    with pytest.raises(trtbuild.InputError, match=r"(?s)'x' is not an input.*float64.*to \[4, 3, 160, 160\]"):
        model.infer({"images": np.zeros((5, 3, 160, 160)), "x": 1})


def test_a_missing_gpu_is_an_error_unless_there_is_no_driver(bundle, monkeypatch):
    monkeypatch.setattr(gpu, "has_driver", lambda: False)
    assert trtbuild.load(bundle).device == "cpu"
    with pytest.raises(trtbuild.DeviceError, match="needs an NVIDIA driver"):
        trtbuild.load(bundle, "cuda")
    with pytest.raises(trtbuild.InputError, match="Unknown device 'gpu'"):
        trtbuild.load(bundle, "gpu")
    with pytest.raises(trtbuild.InputError, match="Unknown device 0: use auto, cpu, cuda or cuda:N"):
        trtbuild.load(bundle, 0)
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "gpus", tuple)
    with pytest.raises(trtbuild.DeviceError, match="no GPU 0"):
        trtbuild.load(bundle)
