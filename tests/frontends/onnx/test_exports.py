"""Files that do not describe themselves: a wrong head is refused, and each family has its own tool's defaults."""

import json

import cv2
import numpy as np
import pytest

import trtbuild
from tests.frontends.onnx.models import model
from tests.frontends.onnx.test_heads import (
    BOXES,
    FIRST,
    HEADS,
    RELATIVE,
    SCORES,
    SECOND,
    THIRD,
    giving,
    predicted,
)
from tests.support.detections import assert_same, rows
from trtbuild import InputError
from trtbuild.core.heads.format import IMAGENET
from trtbuild.core.images.boxes import pairwise_iou
from trtbuild.runtime.ultralytics import added_outputs

CELLS = 42  # of 32x64, at strides 8, 16 and 32
CORNERS = np.hstack([BOXES[:, :2] - BOXES[:, 2:] / 2, BOXES[:, :2] + BOXES[:, 2:] / 2])


def spread(count, *ranges):
    """A column for each range."""
    low, high = np.transpose(ranges)
    return np.random.default_rng(0).uniform(low, high, (count, len(ranges)))


# What each family gives where there is no object.
PIXELS, NOTHING, LIKELY = [(0, 64), (0, 32), (4, 20), (4, 20)], (0, 1e-4), (0.1, 0.6)
YOLOV8 = spread(CELLS, *PIXELS, *[NOTHING] * 4)
DECODED = spread(CELLS, *PIXELS, NOTHING, *[LIKELY] * 3)
SHARES = spread(100, *[(0, 1)] * 4)
FILES = {
    "yolov8": {"y": YOLOV8.T},
    "yolov8, transposed": {"y": YOLOV8},
    "yolov5": {"y": spread(3 * CELLS, *PIXELS, NOTHING, *[LIKELY] * 3)},
    "yolov6": {"y": DECODED},
    "yolox": {"y": spread(CELLS, *[(-1, 2)] * 4, NOTHING, *[LIKELY] * 3)},
    "pose": {"y": spread(CELLS, *PIXELS, NOTHING, *PIXELS[:2], LIKELY).T},
    "ssd": {"scores": np.full((1917, 3), [0.9, 0.06, 0.04]), "boxes": spread(1917, *[(0, 1)] * 4)},
    "small ssd": {"scores": np.full((100, 3), [0.9, 0.06, 0.04]), "boxes": SHARES},
    "ssd's offsets": {"scores": spread(100, *[(-4, 4)] * 3), "boxes": 8 * SHARES - 4},
    "detr": {"logits": spread(100, (-9, 0), (-9, 0), (5, 9)), "boxes": SHARES},
    "rtdetr": {"logits": spread(100, *[(-7, -2)] * 3), "boxes": SHARES},
}


@pytest.mark.parametrize(
    ("file", "head", "message"),
    [
        ("yolov5", "yolo", r"3 anchors for each cell\. Use head=yolov5\.$"),
        ("yolov5", "yolox", r"gives y \[1, 126, 8\]\. Use head=yolov5\.$"),
        ("yolov6", "yolo", r"an objectness before its classes\. Use head=yolov5\.$"),
        ("yolov8", "yolov5", r"no objectness\. Use head=yolo\.$"),
        ("yolov8, transposed", "yolov5", r"no objectness\. Use head=yolo\.$"),
        ("yolov8", "yolox", r"boxes in pixels.*Use head=yolo\.$"),
        ("yolov8", "rtdetr", r"not shares of the input\. Use head=yolo\.$"),
        ("yolov8", "classifier", r"Use head=yolo\.$"),
        ("yolox", "yolov5", r"not the input's pixels\. Use head=yolox"),
        ("pose", "yolo", r"not probabilities\. No head fits"),
        ("ssd", "detr", r"1917 rows.*No head fits"),
        ("small ssd", "detr", r"probabilities in place of logits\. No head fits"),
        ("ssd's offsets", "detr", r"not shares of the input\. No head fits"),
        ("detr", "rtdetr", r"a last class for no object\. Use head=detr\.$"),
        ("rtdetr", "detr", r"no last class for no object\. Use head=rtdetr\.$"),
    ],
)
def test_a_wrong_head_is_refused_with_the_one_that_fits(build, file, head, message):
    with pytest.raises(InputError, match=message):
        build(giving(FILES[file]), head=head)


def test_a_segmenter_is_refused_as_a_detector_and_has_a_head_of_its_own(build):
    text = """(float[1,3,32,64] x) => (float[1,11,42] y, float[1,4,8,16] protos) {
        c = Conv<strides=[4,4], pads=[1,1,1,1]>(x, w)  protos = Abs(c)  y = Identity(table)
    }"""
    table = np.pad(np.hstack([BOXES, SCORES, np.full((3, 4), 1.52)]), [(0, CELLS - 3), (0, 0)])
    made = model(text, table=np.float32(table.T[None]))
    with pytest.raises(InputError, match=r"scores from 0.01 to 1.52.*Use head=yolo-seg\.$"):
        build(made, head="yolo")
    bundle = build(made, head="yolo-seg", precision="fp32")
    assert bundle.manifest.task == "segment"
    assert_same(predicted(bundle), np.float32([FIRST, THIRD]))


def test_yolov5s_own_export_in_fp16_is_recognised_and_has_its_tools_thresholds(build):
    text = """(float16[1,3,32,64] images) => (float16[1,42,8] output0) {
        c = Conv(images, w)  mean = ReduceMean<keepdims=0>(c)  none = Mul(mean, zero)  output0 = Add(none, table)
    }"""
    weights = {"w": np.ones((1, 3, 1, 1)), "zero": 0, "table": HEADS["yolov5"]["y"][None]}
    made = model(text, **{name: np.float16(x) for name, x in weights.items()})
    for key, value in {"stride": 32, "names": ["a", "b", "c"]}.items():
        made.metadata_props.add(key=key, value=str(value))
    bundle = build(made)
    options = bundle.manifest.options
    assert (options.conf, options.iou, options.max_det, options.agnostic) == (0.25, 0.45, 1000, False)
    assert_same(predicted(bundle), np.float32([FIRST, THIRD]))
    assert build(made, nms="none").manifest.inputs[0].dtype == "float16"


def with_zeros(body, outputs, extra_input="", **weights):
    text = f"""(float[n,3,32,64] images{extra_input}) => ({outputs}) {{
        c = Conv(images, w) g = GlobalAveragePool(c) f = Flatten(g) p = MatMul(f, nothing) zeros = Reshape(p, column)
        {body}
    }}"""
    return model(text, nothing=np.zeros((4, 1), np.float32), column=np.int64([-1, 1, 1]), **weights)


@pytest.mark.gpu
@pytest.mark.parametrize("head", ["yolo", "yolov5"])
def test_deepstreams_rows_of_six_get_nms(build, head):
    body = """boxes = Add(zeros, corners)  all = Add(zeros, table)  best = ReduceMax<axes=[2]>(all)
        place = ArgMax<axis=-1>(all)  label = Cast<to=1>(place)  output = Concat<axis=2>(boxes, best, label)"""
    made = with_zeros(body, "float[n,3,6] output", corners=CORNERS[None], table=SCORES[None])
    bundle = build(made, head=head, max_batch=2, verify=True)
    assert (len(bundle.manifest.names), bundle.manifest.options.iou) == (3, 0.45)
    # Ultralytics' client would take the file's own rows as finished.
    assert [y.shape for y in added_outputs(bundle.manifest)] == [(-1, 7, 3)]
    for device in ("cpu", "cuda"):
        assert_same(predicted(bundle, device), np.float32([FIRST, THIRD]))


def test_rows_of_six_are_told_from_two_classes_by_their_values(build):
    made = giving({"output": np.column_stack([CORNERS, SCORES.max(axis=1), SCORES.argmax(axis=1)])})
    with pytest.raises(InputError, match="Give names"):
        build(made, head="yolo")
    with pytest.raises(InputError, match="labels from 0 to 2, for 2 classes"):
        build(made, head="yolo", names="a,b")
    assert_same(predicted(build(made, head="yolo", names="a,b,c")), np.float32([FIRST, THIRD]))


@pytest.mark.gpu
def test_a_detr_that_takes_its_target_sizes_predicts(build):
    body = """all = Add(zeros, table)  flat = Flatten(all)  scores, places = TopK(flat, k)
        queries = Div(places, three)  start = Mul(queries, three)  labels = Sub(places, start)
        chosen = Gather(shares, queries)  twice = Concat<axis=1>(orig_target_sizes, orig_target_sizes)
        sides = Cast<to=1>(twice)  extent = Unsqueeze(sides, one)  boxes = Mul(chosen, extent)"""
    made = with_zeros(
        body,
        "int64[n,3] labels, float[n,3,4] boxes, float[n,3] scores",
        ", int64[n,2] orig_target_sizes",
        table=SCORES[None],
        shares=CORNERS / np.float32([64, 32, 64, 32]),
        k=np.int64([3]),
        three=np.int64(3),
        one=np.int64([1]),
    )
    bundle = build(made, head="rtdetr", max_batch=2, verify=True)
    assert ([x.name for x in bundle.manifest.inputs], len(bundle.manifest.names)) == (["images"], 3)
    assert bundle.manifest.verification.status == "passed"
    for device in ("cpu", "cuda"):
        assert_same(predicted(bundle, device), np.float32([FIRST, SECOND, THIRD]))
    assert len(build(made).manifest.inputs) == 2


@pytest.mark.parametrize("sides", ["32,64", "height,width"])
def test_a_detr_that_takes_a_pixel_mask_predicts(build, sides):
    body = """mask = Cast<to=1>(pixel_mask)  share = ReduceMean<axes=[1,2]>(mask)
        logits = Add(zeros, table)  boxes = Mul(share, shares)"""
    tables = {"table": np.float32(HEADS["detr"]["logits"][None]), "shares": RELATIVE[None]}
    made = with_zeros(
        body, "float[n,3,4] logits, float[n,3,4] boxes", f", int64[n,{sides}] pixel_mask", **tables
    )
    assert_same(predicted(build(made, head="detr")), np.float32([FIRST, SECOND, THIRD]))


def test_a_relative_of_rtdetr_gets_its_own_normalisation_or_asks_for_it(build):
    logits, boxes = HEADS["rtdetr"].values()
    rf_detr = build(giving({"dets": boxes, "labels": logits}), head="rtdetr").manifest.letterbox
    assert rf_detr.model_dump(include=set(IMAGENET)) == IMAGENET
    body = "attention = Softmax(zeros)  logits = Mul(attention, table)  pred_boxes = Add(zeros, shares)"
    made = with_zeros(
        body, "float[n,3,3] logits, float[n,3,4] pred_boxes", table=logits[None], shares=boxes[None]
    )
    with pytest.raises(InputError, match="mean and std: this file does not tell"):
        build(made, head="rtdetr")
    assert build(made, head="rtdetr", mean=0.5, std=0.25).manifest.letterbox.deviation == (0.25,) * 3


@pytest.mark.parametrize("head", ["yolox", "rtdetr"])
def test_a_rebuild_keeps_the_defaults_that_an_earlier_release_took(build, tmp_path, head):
    made, then = giving(HEADS["yolox"]), {"fit": "pad", "iou": 0.7, "agnostic": False}
    if head == "rtdetr":
        body = "attention = Softmax(zeros)  logits = Mul(attention, table)  pred_boxes = Add(zeros, shares)"
        logits, boxes = (x[None] for x in HEADS["rtdetr"].values())
        made = with_zeros(body, "float[n,3,3] logits, float[n,3,4] pred_boxes", table=logits, shares=boxes)
        then = {"mean": 0, "std": 1}
    old = build(made, head=head, conf=0.25, max_det=300, **then)
    file = old.save(tmp_path / "old") / "manifest.json"
    stored = json.loads(file.read_bytes()) | {"format": 2, "requested": {"head": head}}
    del stored["letterbox"]["mean"], stored["letterbox"]["deviation"]  # 0.2.0 left out the usual ones
    file.write_text(json.dumps(stored))
    once = trtbuild.build(file.parent, verify=False)
    for new in (once.manifest, trtbuild.build(once, verify=False).manifest):
        assert new.letterbox == old.manifest.letterbox
        assert dict(new.options) == dict(old.manifest.options) | {"rect": False, "fit": new.letterbox.fit}
    assert trtbuild.build(file.parent, conf=0.6, verify=False).manifest.options.conf == 0.6


def yolox_demo(session, photo, conf):
    """The steps of YOLOX's demo, as its documentation gives them."""
    image, (side, _) = cv2.imread(str(photo)), session.get_inputs()[0].shape[2:]
    ratio = side / max(image.shape[:2])
    height, width = (int(n * ratio) for n in image.shape[:2])
    canvas = np.full((side, side, 3), 114, np.float32)
    canvas[:height, :width] = cv2.resize(image, (width, height))
    ((table,),) = session.run(None, {session.get_inputs()[0].name: canvas.transpose(2, 0, 1)[None]})
    x, y, step = np.transpose([(x, y, n) for n in (8, 16, 32) for y, x in np.ndindex(side // n, side // n)])
    centres, halves = (table[:, :2].T + np.stack([x, y])) * step, np.exp(table[:, 2:4].T) * step / 2
    scores = table[:, 4:5] * table[:, 5:]
    found = np.column_stack(
        [*(centres - halves) / ratio, *(centres + halves) / ratio, scores.max(1), scores.argmax(1)]
    )
    kept = []
    for row in sorted(found[found[:, 4] > conf], key=lambda row: -row[4]):
        if not kept or pairwise_iou(row[None, :4], np.array(kept)[:, :4]).max() <= 0.45:
            kept.append(row)
    kept = np.reshape(kept, (-1, 6))
    kept[:, :4] = kept[:, :4].clip(0, image.shape[1::-1] * 2)
    return kept


def test_yolox_answers_as_its_demo_does(data, coco, full):
    path, total = data / "onnx/yolox-nano-custom.onnx", 0
    bundle = trtbuild.build(path, head="yolox", nms="kernel", precision="fp32", verify=False)
    import onnxruntime  # the build has turned its telemetry off

    assert bundle.manifest.options.conf == 0.3
    session = onnxruntime.InferenceSession(path)
    with trtbuild.load(bundle, "cpu") as loaded:
        for photo in coco if full else coco[:32]:
            expected = yolox_demo(session, photo, 0.1)
            np.testing.assert_allclose(rows(loaded.predict(photo, conf=0.1)[0]), expected, atol=0.01)
            total += len(expected)
    print(f"{total} detections")
    assert total > 10
