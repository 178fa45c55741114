"""What CUDA, TensorRT and nvJPEG require of their callers, on the simulated device."""

import gc
import threading

import numpy as np
import pytest

import trtbuild
from tests.runtime.test_calls import PICTURES, OnDevice, small
from tests.support import shapes
from tests.support.graphs import document, node
from trtbuild.builder.compiler import config
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.device.gpu import call, gpus
from trtbuild.runtime.tensorrt.slot import ExecutionSlot
from trtbuild.serving import Devices
from trtbuild_api.service.inference.triton import ModelConfig

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]
X = np.float32([[-1, 2]])
JPEG = shapes.encode(PICTURES[0], "JPEG", quality=95)
MIB = 1 << 20
HELD = [
    f"{kind} held" for kind in ("graphs", "streams", "contexts", "engines", "device bytes", "pinned bytes")
]


@pytest.fixture(scope="module")
def built():
    return small(max_batch=2)


def relu(**options):
    return trtbuild.build(document({"x": X}, node("relu", "x")), precision="fp32", **options)


def test_infer_refuses_a_tensor_from_another_gpu(built, simulated):
    simulated.change(gpus=["L4", "L4"])
    images = preprocessed(PICTURES[:1], built.manifest.letterbox)[0]
    for bundle, name, tensor in ((built, "images", images), (relu(verify=False), "x", X)):
        with trtbuild.load(bundle, "cuda:0") as model:
            with pytest.raises(trtbuild.InputError, match=f"{name} is on cuda:1, and the model is on cuda:0"):
                model.infer({name: OnDevice(tensor, gpu=1)})
            here, from_host = (model.infer({name: x}) for x in (OnDevice(tensor), tensor))
            np.testing.assert_equal(here, from_host)


def test_nothing_of_ours_uses_the_legacy_stream(built, simulated):
    with trtbuild.load(built, "cuda") as model:
        model.predict([PICTURES[0], JPEG, OnDevice(PICTURES[0])], tile=128)
        model.predict(iter([OnDevice(PICTURES[0])]))
    with trtbuild.load(relu(verify=False), "cuda") as model:
        assert model.infer({"x": model.infer({"x": X}, on_device=True)["y"]})["y"].tolist() == [[0, 2]]
    assert simulated.counts()["legacy stream uses"] == 0


def test_the_callers_own_use_of_the_legacy_stream_spoils_no_capture(simulated, monkeypatch, caplog):
    enqueue, outcomes = ExecutionSlot.enqueue, []

    def use_the_legacy_stream():
        with gpus()[0].current():
            outcomes.append(call("cuStreamSynchronize", 1))

    def interrupted(slot, binding):
        enqueue(slot, binding)
        (other := threading.Thread(target=use_the_legacy_stream)).start()
        other.join()

    monkeypatch.setattr(ExecutionSlot, "enqueue", interrupted)
    with trtbuild.load(relu(verify=False), "cuda") as model:
        assert model.infer({"x": X})["y"].tolist() == [[0, 2]]
    assert (outcomes, simulated.counts()["cuGraphLaunch"]) == ([None, None], 1)


@pytest.mark.parametrize("allocates", [False, True])
def test_an_rtx_plan_is_captured_unless_it_allocates_as_older_ones_do(allocates, simulated, monkeypatch):
    def as_it_was(net, *arguments):
        settings = config.configure(net, *arguments)
        settings.clear_flag(net.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        return settings

    if allocates:
        monkeypatch.setattr("trtbuild.builder.compiler.plan.configure", as_it_was)
    with trtbuild.load(relu(verify=False), "cuda") as model:
        assert model.infer({"x": X})["y"].tolist() == [[0, 2]]
    counts = simulated.counts()
    assert counts["cuStreamBeginCapture"] == counts["cuGraphLaunch"] == (not allocates)


@pytest.mark.parametrize("ending", ["closed", "dropped", "dropped in a cycle"])
def test_a_model_is_destroyed_whole_and_in_order(ending, built, simulated):
    model = trtbuild.load(built, "cuda")
    model.predict([JPEG, *PICTURES])
    assert all(simulated.counts()[name] for name in HELD)
    if ending == "closed":
        model.close()
    elif ending == "dropped in a cycle":
        model._session.runner.engine.itself = model
    del model
    gc.collect()
    counts = simulated.counts()
    assert {name: counts[name] for name in [*HELD, "destroyed out of order"] if counts[name]} == {}


def test_a_stream_outlives_the_model_that_it_came_from(built):
    results = trtbuild.load(built, "cuda").stream(iter(PICTURES[:2]))
    gc.collect()
    assert [len(result) > 0 for result in results] == [True, True]


def test_an_nvjpeg_with_known_vulnerabilities_is_given_no_file(built, simulated, caplog):
    simulated.change(nvjpeg_version=(12, 4, 0))
    with trtbuild.load(built, "cuda") as model:
        assert len(model.predict(JPEG)[0]) == len(shapes.scene(0)[1])
    counts = simulated.counts()
    assert counts["nvjpegDecode"] == counts["nvjpegGetImageInfo"] == 0
    assert "decoded on the CPU. nvJPEG 12 is not safe" in caplog.text


def test_a_served_engines_memory_includes_its_contexts_and_graphs(built, simulated):
    simulated.change(context_bytes=64 * MIB, graph_bytes=16 * MIB)
    (session,) = Devices(gpus(), gpu_jpeg=False).load(built)
    counted, held = session.runner.memory_bytes, simulated.counts()["device bytes held"]
    session.close()
    assert held > 4 * 64 * MIB and abs(counted - held) < MIB


def test_a_plan_for_one_model_of_gpu_serves_on_another_only_after_its_self_check(simulated, monkeypatch):
    simulated.change(tensorrt=True, gpus=["L4", "L40S"])
    monkeypatch.setattr(
        "trtbuild.builder.compiler.targets.Toolchain.suits_other_models", False
    )  # as before 10.9
    unverified, verified = relu(verify=False), relu()
    trtbuild.load(unverified, "cuda:0").close()
    with pytest.raises(
        trtbuild.DeviceError, match=r"(?s)L40S.*another model of GPU, and keeps no answers.*Rebuild"
    ):
        trtbuild.load(unverified, "cuda:1")
    monkeypatch.setenv("TRTBUILD_SELF_CHECK", "off")
    simulated.change(wrong_by=1)
    with pytest.raises(trtbuild.DeviceError, match="engine failed its self-check"):
        trtbuild.load(verified, "cuda:1")
    simulated.change(wrong_by=0, driver=13010)  # the outcome is kept for each driver
    trtbuild.load(verified, "cuda:1").close()


def test_the_v2_config_of_a_head_plan_has_the_shapes_that_infer_gives():
    """Its anchors have no batch axis, so Triton's clients must not put one in front."""
    bundle = small(max_batch=2, nms="kernel", rect=False)
    described = ModelConfig.of("net", bundle.manifest)
    with trtbuild.load(bundle, "cuda") as model:
        outputs = model.infer({"images": preprocessed(PICTURES[:2], bundle.manifest.letterbox)[0]})
    assert (described.max_batch_size, described.dynamic_batching) == (0, None)
    assert {
        y.name: tuple(2 if n == -1 else n for n in y.dims) for y in described.output if y.name != "+head"
    } == {name: y.shape for name, y in outputs.items()}
