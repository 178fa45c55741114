"""A classifier's own transforms, against torchvision and Ultralytics."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import trtbuild
from tests.support.invented import PICTURES, invented_model
from tests.support.oracle import assert_results_match, oracle_results
from trtbuild.builder.architectures.yolo.transform import follow
from trtbuild.builder.frontends.checkpoints.checkpoint import read_checkpoint
from trtbuild.builder.frontends.read import read_model
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.preprocessing import preprocessed

T = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
MODES = T.InterpolationMode
NORMALISE = T.Normalize((0.1, 0.2, 0.3), (0.9, 0.8, 0.7))
IMAGES = [
    np.random.default_rng(0).integers(0, 256, (*x, 3), np.uint8) for x in [(90, 141), (200, 67), (9, 14)]
]


def followed(pipeline, folder):
    model = torch.nn.Linear(1, 1)
    model.transforms = pipeline
    torch.save({"model": model}, folder / "a.pt")
    return follow(read_checkpoint(folder / "a.pt").transforms)


def assert_prepares_alike(pipeline, folder):
    own = followed(pipeline, folder)
    preprocess = Preprocess(
        size=own.size, stride=1, layout="NCHW", channels="RGB", divide_by=255, **own.scaling
    )
    mean, deviation = own.normalisation or (0, 1)
    expected = np.stack([pipeline(Image.fromarray(image)) for image in IMAGES]) * deviation + mean
    levels = (
        np.abs(
            preprocessed(IMAGES, Preprocess.model_validate_json(preprocess.model_dump_json()))[0] - expected
        )
        * 255
    )
    assert levels.max() < 1.001


PIPELINES = {
    "stretch": T.Compose([T.Resize((32, 32)), T.ToTensor(), NORMALISE]),
    "oblong": T.Compose([T.Resize((32, 48)), T.CenterCrop((32, 48)), T.ToTensor()]),
    "margin": T.Compose([T.Resize(37), T.CenterCrop(32), T.ToTensor(), T.Normalize([0.5], [0.2, 0.3, 0.4])]),
    "stretched margin": T.Compose(
        [T.Resize((41, 36)), T.CenterCrop(32), T.ToTensor(), T.Normalize(0.5, 0.5)]
    ),
    "tensor first": T.Compose([T.ToTensor(), T.Compose([T.Resize((32, 32))])]),
    "pillow's number": T.Compose([T.Resize((32, 32), Image.BICUBIC), T.ToTensor()]),
    "v2": v2.Compose([v2.Resize(36), v2.CenterCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
} | {mode.value: T.Compose([T.Resize(35, mode), T.CenterCrop(32), T.ToTensor()]) for mode in MODES}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_input_is_within_one_grey_level_of_torchvision(name, tmp_path):
    assert_prepares_alike(PIPELINES[name], tmp_path)


def test_the_transforms_of_ultralytics_8_0(ultralytics, tmp_path):
    from ultralytics.data import augment as old

    assert_prepares_alike(T.Compose([old.CenterCrop(32), old.ToTensor(), NORMALISE]), tmp_path)


@pytest.mark.parametrize(
    "steps, message",
    [
        ([T.Resize((8, 8)), T.Grayscale(3), T.ToTensor()], "Grayscale, which is not supported"),
        ([T.RandomResizedCrop(8), T.ToTensor()], "RandomResizedCrop"),
        ([io.StringIO(), T.ToTensor()], "StringIO"),
        ([T.Resize(8), T.ToTensor()], "no CenterCrop"),
        ([T.CenterCrop(8), T.ToTensor()], "CenterCrop, which is repeated or out of order"),
        ([T.Resize(8), T.CenterCrop(9), T.ToTensor()], "takes 9x9 from 8x8"),
        ([T.Resize(8, max_size=9), T.CenterCrop(8), T.ToTensor()], "max_size"),
        ([T.ToTensor(), T.Resize((8, 8), antialias=False)], "Resize, which scales a tensor"),
        ([T.Resize((8, 8)), T.PILToTensor()], "no ToTensor"),
        ([T.ToTensor(), T.Normalize(0, 0)], "not a mean and a deviation"),
    ],
    ids=range(10),
)
def test_what_cannot_be_followed_is_refused_by_name(steps, message, tmp_path):
    with pytest.raises(trtbuild.InputError, match=message):
        followed(T.Compose(steps), tmp_path)


def test_a_stretching_classifier_matches_ultralytics_and_a_rebuild_keeps_it(ultralytics, tmp_path):
    model = invented_model("yolov8n-cls.yaml")
    model.transforms = T.Compose([T.Resize((64, 64), MODES.BICUBIC), T.ToTensor(), NORMALISE])
    torch.save({"model": model, "train_args": {"imgsz": 64}}, path := tmp_path / "a.pt")
    bundle = trtbuild.build(path, precision="fp32", verify=False)
    with trtbuild.load(bundle, "cpu") as loaded:
        assert_results_match(loaded.predict(PICTURES), oracle_results(path, PICTURES))
    preprocess = read_model(bundle, BuildOptions(size=32)).letterbox
    assert (preprocess.size, preprocess.fit, preprocess.interpolation) == ((32, 32), "stretch", "bicubic")
