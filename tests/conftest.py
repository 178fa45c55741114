import gc
import os
import signal
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import trtbuild
from tests.support import shapes
from tests.support.kernels import on_gpu
from tests.support.networks import run_engine
from tests.support.services import AWS_SETTINGS, S3, Postgres, Valkey, program
from trtbuild.runtime.device.gpu import gpus

pytest_plugins = ["tests.simulated.fixtures"]
DATA = Path(os.environ.get("TRTBUILD_TEST_DATA") or Path(__file__).parents[2] / "shared/data").resolve()
SLOWEST_FIRST = ("tests/test_real_", "tests/api/", "tests/frontends/checkpoints/", "")
WHOLE_MODELS = ("tests/test_real_", "tests/architectures/", "tests/quantize/test_builds.py")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the tests marked gpu on a real GPU, and only those"
    )
    parser.addoption("--cluster", action="store_true", help="run the tests marked cluster, and only those")
    parser.addoption("--image", action="store_true", help="also run the tests that build the container image")
    parser.addoption("--install", action="store_true", help="also run the tests that install with pip")
    parser.addoption("--full", action="store_true", help="use all the test data, not a fixed subset of it")


def pytest_configure(config):
    gc.set_threshold(200_000)  # with torch imported, each full collection takes a second
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell's background job starts with it ignored
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    os.environ.update(
        TRTBUILD_CACHE_DIR=scratch.name,
        YOLO_CONFIG_DIR=scratch.name,
        ORT_DISABLE_TELEMETRY="1",
        YOLO_OFFLINE="1",
        YOLO_AUTOINSTALL="false",
        **AWS_SETTINGS,
    )
    if config.getoption("--cluster"):
        try:
            for name in (*Postgres.programs, *Valkey.programs, *S3.programs):
                program(name)
        except FileNotFoundError as error:
            raise pytest.UsageError(str(error)) from None
    if not config.getoption("--gpu"):  # so that the suite means the same on every machine
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRTBUILD_DEVICE="cpu")
    if config.getoption("numprocesses"):  # the workers inherit this, and already fill the cores
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")


def pytest_ignore_collect(collection_path, config):
    for name in ("image", "install"):
        if collection_path == Path(__file__).parent / name and not config.getoption(f"--{name}"):
            return True


def needs_services(item):
    return item.get_closest_marker("cluster") is not None


def runs_on_a_real_gpu(item):
    marked = any(item.get_closest_marker(name) for name in ("gpu", "hardware"))
    return marked and "simulated" not in item.fixturenames


def pytest_itemcollected(item):
    if item.nodeid.startswith(WHOLE_MODELS):
        item.add_marker(pytest.mark.models)


def pytest_collection_modifyitems(config, items):
    # Short files come last, so that the workers finish together.
    items.sort(key=lambda item: [item.nodeid.startswith(start) for start in SLOWEST_FIRST].index(True))
    wanted = config.getoption("--cluster")
    config.hook.pytest_deselected(items=[item for item in items if needs_services(item) != wanted])
    items[:] = [item for item in items if needs_services(item) == wanted]
    if config.getoption("--gpu"):
        if not gpus():
            raise pytest.UsageError("--gpu needs an NVIDIA GPU, and there is none")
        items[:] = [item for item in items if runs_on_a_real_gpu(item)]


@pytest.fixture(scope="session")
def full(pytestconfig):
    return pytestconfig.getoption("--full")


@pytest.fixture(scope="session")
def thorough(pytestconfig, full):
    """Whether a `gpu` test can afford all its data. The simulated device is slow."""
    return full or pytestconfig.getoption("--gpu")


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as service:
        yield service


@pytest.fixture(scope="session")
def valkey():
    with Valkey() as service:
        yield service


@pytest.fixture(scope="session")
def s3():
    with S3() as service:
        yield service


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("no test data: set TRTBUILD_TEST_DATA")
    return DATA


@pytest.fixture(scope="session")
def coco(data):
    return sorted((data / "coco128val").rglob("*.jpg"))


@pytest.fixture(scope="session")
def coco_sample(coco, full):
    """Every fourth image, or all of them with `--full`."""
    return coco if full else coco[::4]


@pytest.fixture(scope="session")
def ultralytics():
    with warnings.catch_warnings(action="ignore"):
        module = pytest.importorskip("ultralytics", reason="the oracle extra is not installed")
    import ultralytics.data.augment
    import ultralytics.nn.tasks  # noqa: F401

    module.settings.update(sync=False)
    return module


@pytest.fixture(scope="session")
def bundle():
    """The demo's detector, with a dynamic batch."""
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, max_batch=4)


@pytest.fixture(scope="session")
def model(bundle):
    with trtbuild.load(bundle, "cpu") as loaded:
        yield loaded


@pytest.fixture(scope="session", params=[pytest.param("engine", marks=pytest.mark.gpu)])
def run_network(pytestconfig):
    """`run_network(graph, *input_sets)`: a real build, then the engine. Tests allow `run_engine` TF32's error."""

    def run_read_back(graph, *input_sets):
        """A simulated engine is its network read back, so it is held to FP32's."""
        return run_engine(graph, *input_sets)

    return run_engine if pytestconfig.getoption("--gpu") else run_read_back


@pytest.fixture(scope="session", params=[pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel_backend():
    return on_gpu
