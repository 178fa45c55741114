"""The tasks with no boxes and no ranking: `semantic`, `depth` and `embedding`, from small ONNX models."""

import functools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate

import trtbuild
from tests.api.test_eval import run
from tests.frontends.onnx.models import WEIGHTS, model
from tests.support import shapes
from tests.support.outputs import model_for
from tests.support.server import Server, assert_problem
from trtbuild import InputError, Result
from trtbuild.builder.stages import prepare
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.upsampling import restored
from trtbuild.core.tasks import TASKS
from trtbuild.core.tasks.task import NO_ROWS
from trtbuild.evaluation.semantic import count_pixels, read_masks
from trtbuild.runtime.selfcheck.compare import Comparison, failures
from trtbuild_client import Client

PICTURE = shapes.scene(0)[0]
FOLDER = tempfile.TemporaryDirectory()
FIELDS = {"semantic": "semantic_mask", "depth": "depth", "embedding": "embedding"}
CONV = "c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, {})\n"
GRAPHS = {
    "semantic": ("float[n,4,16,24]", CONV.format("w") + "y = Identity(c)"),
    "depth": ("float[n,16,24]", CONV.format("w") + "y = ReduceMax<axes=[1], keepdims=0>(c)"),
    "embedding": ("float[n,4,1,1]", CONV.format("w") + "y = GlobalMaxPool(c)"),
}


def onnx(output, body, image="float[n,3,32,48]"):
    made = model(
        f"({image} x) => ({output} y) {{ {body} }}",
        one=WEIGHTS["w"][:1],
        half=np.float32(0.5),
        white=np.float32(255),
    )
    (path := Path(FOLDER.name, "model.onnx")).write_bytes(made.SerializeToString())
    return path


def predicted(made, head="semantic", **options):
    bundle = trtbuild.build(made, head=head, precision="fp32", verify=False, **options)
    return trtbuild.load(bundle, "cpu").predict(PICTURE)[0]


@functools.cache
def built(task, device="cpu"):
    """The simulated device knows only the plans that were built on it."""
    return trtbuild.build(onnx(*GRAPHS[task]), head=task, max_batch=2)


def assert_alike(found, expected):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())
    else:
        assert found.dtype == expected.dtype and np.mean(found == expected) > 0.99


@pytest.mark.parametrize("size", [(50, 131), (64, 96), (301, 77), (9, 5), (1, 40)])
@pytest.mark.parametrize("cells", [(8, 12), (64, 96)])
@pytest.mark.parametrize(
    "fit, way",
    [
        ("stretch", "bilinear"),
        ("stretch", "bicubic"),
        ("stretch", "corners_twice"),
        ("pad", "bilinear_twice"),
    ],
)
def test_a_map_is_scaled_as_torch_scales_it(size, cells, fit, way):
    form = {"stride": 32, "layout": "NCHW", "channels": "RGB", "divide_by": 255}
    at = Placement.of(*size, Preprocess(size=(64, 96), fit=fit, upsampling=way, **form))
    maps = expected = torch.randn(1, 300 if size == (9, 5) else 3, *cells, generator=torch.manual_seed(0))
    mode = {"mode": "bicubic" if way == "bicubic" else "bilinear", "align_corners": "corners" in way}
    if "twice" in way:
        left, top, right, bottom = at.destination
        expected = interpolate(maps, at.size, **mode)[..., top:bottom, left:right]
    expected = interpolate(expected, size, **mode)[0]
    np.testing.assert_allclose(restored(maps[0, :1].numpy(), at, False), expected[0], atol=2e-4)
    assert np.mean(restored(maps[0].numpy(), at, True) == expected.argmax(0).numpy()) > 0.999


@pytest.mark.parametrize("task", FIELDS)
def test_it_is_verified_in_its_own_terms(task):
    manifest, own = built(task).manifest, TASKS[task]
    assert (manifest.task, manifest.verification.status) == (task, "passed")
    assert f"1 - {own.agreement_metric}" in {x.metric for x in manifest.verification.checks}
    assert len(manifest.names) == (4 if task == "semantic" else 0)
    assert prepare(built(task), None, None, {}).source.outputs == manifest.outputs
    right = np.random.default_rng(0).random(manifest.outputs[-1].min_shape, np.float32)
    comparison = Comparison(BuildOptions(), "fp16")
    comparison.add_answers(own, {own.outputs[0]: np.flip(right)}, {own.outputs[0]: right})
    assert failures(comparison.checks())


@pytest.mark.parametrize("task", FIELDS)
def test_it_is_drawn_printed_and_read_back(task, tmp_path):
    (result,) = trtbuild.load(built(task), "cpu").predict(PICTURE)
    value = getattr(result, FIELDS[task])
    assert result and value.shape == ((4,) if task == "embedding" else PICTURE.shape[:2])
    again = Result.from_dict(json.loads(json.dumps(result.to_dict())))
    np.testing.assert_allclose(getattr(again, FIELDS[task]), value, atol=np.ptp(value) / 100_000)
    assert again.names == result.names and (result.draw(PICTURE) != PICTURE).any()
    built(task).save(tmp_path / "a.trt"), Image.fromarray(PICTURE).save(tmp_path / "a.png")
    printed = run("predict", tmp_path / "a.trt", tmp_path / "a.png", "--device", "cpu").stdout
    assert f"a.png: {TASKS[task].summary(result)}" in printed and "detection" not in printed


def test_json_keeps_many_labels_and_values_that_are_not_finite():
    mask, depth = np.uint16([[0, 257, 300]]), np.float32([[2, np.inf, -1]])
    result = Result(
        **NO_ROWS, class_names=(), width=3, height=1, device="cpu", semantic_mask=mask, depth=depth
    )
    again = Result.from_dict(record := result.to_dict())
    np.testing.assert_array_equal(again.semantic_mask, mask)
    np.testing.assert_array_equal(again.depth, [[2, np.nan, -1]])
    for change, cause in [({"width": 4}, "not the image's"), ({"depth": {"png": "AAAA"}}, "not a whole PNG")]:
        with pytest.raises(InputError, match=cause):
            Result.from_dict(record | change)


def test_a_constant_depth_is_drawn_and_sent_as_one():
    result = predicted(onnx("float[n,1,16,24]", CONV.format("one") + "z = Sub(c, c) y = Exp(z)"), "depth")
    assert len(np.unique(result.draw(0 * PICTURE)[60:].reshape(-1, 3), axis=0)) == 1
    assert np.unique(Result.from_dict(result.to_dict()).depth) == pytest.approx([1])


@pytest.mark.parametrize("task", FIELDS)
def test_what_needs_boxes_is_refused(task):
    loaded = trtbuild.load(built(task), "cpu")
    for keywords in ({"tile": 64}, {"conf": 0.5}, {"classes": [0]}, {"secondary": loaded}):
        with pytest.raises(InputError, match=f"{next(iter(keywords))}.* {task}"):
            loaded.predict(PICTURE, **keywords)
    with pytest.raises(InputError, match="Tracking needs boxes"):
        next(loaded.stream([PICTURE], track=True))


@pytest.mark.gpu
@pytest.mark.parametrize("task", FIELDS)
def test_a_gpu_gives_the_cpus_answer_also_as_a_second_model(task, bundle):
    cpu, long = trtbuild.load(built(task), "cpu"), np.tile(PICTURE[90:110], (1, 9, 1))  # it goes in two parts
    with trtbuild.load(built(task, "cuda"), "cuda") as gpu:
        images = [PICTURE, long, long.transpose(1, 0, 2)]
        (first,) = model_for("detect", bundle).predict(PICTURE, secondary=gpu)
        found = gpu.predict(images) + Result.from_dict(first.to_dict()).secondary
    assert len(first)
    for ours, theirs in zip(found, cpu.predict(images + first.crops(PICTURE)), strict=True):
        assert_alike(getattr(ours, FIELDS[task]), getattr(theirs, FIELDS[task]))


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["semantic", "depth"])
def test_the_self_check_finds_a_wrong_kernel(task, simulated):
    made = built.__wrapped__(task)
    simulated.change(wrong="maps: rows are not blended")
    with pytest.raises(trtbuild.DeviceError, match="maps kernel failed its self-check"):
        trtbuild.load(made, "cuda")


def test_labels_and_other_layouts_give_the_same_mask():
    expected = predicted(onnx(*GRAPHS["semantic"]))
    assert len(expected) > 1
    assert expected.scores[0] == pytest.approx(np.mean(expected.semantic_mask == expected.labels[0]))
    last = f"t = Transpose<perm=[0,3,1,2]>(x) {CONV.format('w').replace('(x', '(t')} y = Transpose<perm=[0,2,3,1]>(c)"
    for graph in (
        ("int64[n,16,24]", CONV.format("w") + "y = ArgMax<axis=1, keepdims=0>(c)"),
        ("float[n,16,24,4]", last, "float[n,32,48,3]"),
    ):
        np.testing.assert_array_equal(predicted(onnx(*graph)).semantic_mask, expected.semantic_mask)


def test_one_channel_is_a_threshold():
    logits = predicted(onnx("float[n,1,16,24]", CONV.format("one") + "y = Identity(c)"), names="crack")
    assert logits.class_names == ("background", "crack") and len(logits) == 2
    assert (logits.draw(PICTURE) == PICTURE)[60:][logits.semantic_mask[60:] == 0].all()
    tails = ("Identity(s)", "Clip(s, , white)", "Mul(white, s)", "Greater(s, half)")
    for kind, tail in zip(("float", "float", "float", "bool"), tails, strict=True):
        found = predicted(onnx(f"{kind}[n,1,16,24]", CONV.format("one") + f"s = Sigmoid(c) y = {tail}"))
        # A sigmoid is scaled, not its logit.
        assert np.mean(found.semantic_mask == logits.semantic_mask) > 0.98


@pytest.mark.parametrize("kind, tail", [("float", "Round(s)"), ("bool", "GreaterOrEqual(s, half)")])
def test_a_mask_of_zeros_and_ones_does_not_grow(kind, tail):
    found = predicted(onnx(f"{kind}[n,1,16,24]", CONV.format("one") + f"s = Sigmoid(c) y = {tail}"))
    logits = predicted(onnx("float[n,1,16,24]", CONV.format("one") + "y = Identity(c)"))
    assert found.semantic_mask.mean() == pytest.approx(logits.semantic_mask.mean(), abs=0.03)


def test_labels_are_never_taken_for_one_channel():
    body = CONV.format("w") + "a = ArgMax<axis=1>(c) y = Transpose<perm=[0,2,3,1]>(a)"
    with pytest.raises(InputError, match="gives labels"):
        predicted(onnx("int64[n,16,24,1]", body))


@pytest.mark.parametrize(
    "graph, options, message",
    [
        ("semantic", {"head": "classifier"}, r"Use head=semantic\."),
        ("semantic", {"head": "depth"}, r"Use head=semantic\."),
        ("depth", {"head": "embedding"}, r"Use head=semantic or head=depth\."),
        ("embedding", {"head": "semantic"}, "head=embedding"),
        ("semantic", {"head": "semantic", "fit": "cover"}, "would not cover"),
        ("depth", {"head": "depth", "conf": 0.5}, "only for detectors"),
        ("embedding", {"names": "a,b,c,d"}, "say which head it has"),
    ],
)
def test_a_wrong_or_unclear_head_is_refused(graph, options, message):
    with pytest.raises(InputError, match=message):
        prepare(onnx(*GRAPHS[graph]), None, None, options)


def test_a_model_of_no_known_task_asks_for_its_head():
    with pytest.raises(InputError, match=r"raw tensors.*head=classifier.*embedding"):
        predicted(onnx(*GRAPHS["embedding"]), head="auto")


def test_the_client_gets_each_over_http_within_the_limits(tmp_path, bundle):
    file = shapes.encode(PICTURE)
    for task in FIELDS:
        built(task).save(tmp_path / f"{task}.trt")
    bundle.save(tmp_path / "shapes.trt")
    limited = Server(tmp_path, *tmp_path.glob("*.trt"), max_decoded_pixels=2 * PICTURE[..., 0].size)
    with limited as server, Client(str(server.http.base_url)) as client:
        for task, name in FIELDS.items():
            (found,), (expected,) = (
                client.predict(task, file),
                trtbuild.load(built(task), "cpu").predict(file),
            )
            assert_alike(getattr(found, name), getattr(expected, name))
            assert found.names == expected.names
            assert_problem(server.predict(task, file, tile=64), 422, "tile is for")
        assert (
            len(client.predict("embedding", [file] * 3)) == 3
            and len(client.predict("depth", [file] * 2)) == 2
        )
        assert_problem(server.predict("depth", *[file] * 3), 413, "maps would have")
        assert_problem(
            server.predict("semantic", shapes.encode(np.zeros((1, 70_000, 3), np.uint8))),
            413,
            "side of 70,000",
        )
        assert server.predict("shapes", *[file] * 24, secondary="embedding").is_success
        assert_problem(server.predict("shapes", *[file] * 24, secondary="depth"), 413, "The crops have")


@pytest.fixture
def dataset(tmp_path):
    """Its mask is the model's own, but for the top rows."""
    built("semantic").save(tmp_path / "a.trt")
    mask = trtbuild.load(built("semantic"), "cpu").predict(PICTURE)[0].semantic_mask
    truth = mask.copy()
    truth[:20], truth[20:50] = 255, 1
    for folder, pixels in (("images", PICTURE), ("masks", truth)):
        (tmp_path / folder / "val").mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / folder / "val/a.png")
    pairs = [(mask[20:] == label, truth[20:] == label) for label in np.union1d(mask[20:], truth[20:])]
    return tmp_path, truth, np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])


def test_miou_from_png_masks(dataset):
    def scored(*flags):
        done = run("eval", folder / "a.trt", folder, "--json", "--device", "cpu", *flags)
        return json.loads(done.stdout)["metrics"]["semantic"]["miou"], done.exit_code

    folder, truth, expected = dataset
    assert scored("--min-map", 0.999) == (pytest.approx(expected), 3)
    Image.fromarray(truth).save(folder / "masks/val/no image.png")
    assert scored()[0] == pytest.approx(expected) and scored("--strict")[0] < expected * 0.6
    (folder / "masks/val/no image.png").unlink()
    Image.fromarray(np.where(truth == 255, 9, truth + 10)).save(folder / "masks/val/a.png")
    with pytest.raises(InputError, match=r"a\.png has the value 9"):
        scored()
    mapping = "{9: ignore_label, 10: 0, 11: 1, 12: 2, 13: 3}"
    (folder / "data.yaml").write_text(f"val: images/val\nmasks_dir: masks\nlabel_mapping: {mapping}")
    assert scored() == (pytest.approx(expected), 0)


def test_masks_as_people_save_them(tmp_path):
    def labels(pixels):
        path = str(tmp_path / "masks/a.png")
        pixels.save(path) if isinstance(pixels, Image.Image) else cv2.imwrite(path, pixels)
        found = read_masks(
            [tmp_path / "images"], SimpleNamespace(names=("background", "crack")), None, [], False
        )
        return count_pixels(found.examples[0], truth, found).tolist()

    truth = np.uint8([[0, 1, 1]])
    (tmp_path / "images").mkdir(), (tmp_path / "masks").mkdir()
    Image.fromarray(truth).save(tmp_path / "images/a.png")
    (coloured := Image.fromarray(truth)).putpalette([0, 0, 0, 128, 0, 0])
    white, deep = truth * 255, truth.astype(np.uint16)
    modes = [Image.fromarray(white).convert(mode) for mode in ("1", "L", "LA", "RGB", "RGBA")]
    for pixels in (coloured, deep, deep * 65535, np.dstack([white] * 4), *modes):
        assert labels(pixels) == [[1, 2]] * 3
    for pixels, cause in [
        (coloured.convert("RGB"), "in colour"),
        (np.dstack([0 * white] * 3 + [white]), "transparency"),
        (np.dstack([deep] * 3), "16 bits"),
        (truth.T, "is 1x3, and its upright image is 3x1"),
    ]:
        with pytest.raises(InputError, match=cause):
            labels(pixels)


@pytest.mark.gpu
def test_over_256_classes_on_a_gpu(tmp_path):
    weights = np.random.default_rng(0).normal(size=(300, 3, 3, 3)).astype(np.float32)
    weights[:260] = 0
    made = model(f"(float[1,3,32,48] x) => (float[1,300,16,24] c) {{ {CONV.format('w')} }}", w=weights)
    (tmp_path / "a.onnx").write_bytes(made.SerializeToString())
    bundle, image = trtbuild.build(tmp_path / "a.onnx", head="semantic", verify=False), PICTURE[::4, ::4]
    with trtbuild.load(bundle, "cuda") as gpu:
        (found,), (expected,) = gpu.predict(image), trtbuild.load(bundle, "cpu").predict(image)
    assert_alike(found.semantic_mask, expected.semantic_mask)
    assert sorted(found.labels) == list(np.unique(found.semantic_mask)) and found.labels.min() >= 260
