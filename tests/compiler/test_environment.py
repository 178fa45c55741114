"""Old drivers and old TensorRT releases, on the simulated device."""

import importlib
from importlib import metadata

import pytest
from typer.testing import CliRunner

import trtbuild
from tests.support import shapes
from trtbuild.runtime.device import gpu
from trtbuild.runtime.tensorrt import flavors
from trtbuild.runtime.tensorrt.flavors import Toolkit
from trtbuild_api.cli import app

ROUTE = r"\(r550, CUDA 12.4\) is too old .* need r580 or later.* --cuda 12 .*--build-arg CUDA=12"


@pytest.fixture
def installed(monkeypatch):
    """The NVIDIA packages that seem to be installed, for a test to change."""
    packages, real = {"cuda-bindings": "13.0.3", "tensorrt-rtx-cu13": "1.7.1.116"}, metadata.version

    def version(name):
        if not name.startswith(("cuda-", "tensorrt")):
            return real(name)
        if name not in packages:
            raise metadata.PackageNotFoundError(name)
        return packages[name]

    monkeypatch.setattr(metadata, "version", version)
    return packages


@pytest.fixture
def old_driver(simulated, installed):
    simulated.change(driver=12040, tensorrt=True)
    return simulated


@pytest.mark.parametrize("options", [{"flavor": "tensorrt"}, {"flavor": "rtx"}, {"target": "sm120"}], ids=str)
def test_a_build_names_the_driver_and_the_way_out(old_driver, options):
    with pytest.raises(trtbuild.DeviceError, match=ROUTE):
        trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, **options, verify=False)


def test_load_says_the_same_and_the_cpu_still_serves(bundle, old_driver):
    with pytest.raises(trtbuild.DeviceError, match=ROUTE):
        trtbuild.load(bundle)
    picture, _, labels = shapes.scene(0)
    with trtbuild.load(bundle, "cpu") as model:
        assert sorted(model.predict([picture])[0].labels) == sorted(labels)


def test_doctor_says_it_once(old_driver):
    done = CliRunner().invoke(app, ["doctor"])
    failed = [" ".join(line.split()[1:]) for line in done.stdout.splitlines() if line.startswith("FAILED")]
    with pytest.raises(trtbuild.DeviceError, match=ROUTE) as refusal:
        gpu.check_driver()
    assert (done.exit_code, failed) == (1, [f"driver {refusal.value}", "build For the reason above."])


def test_a_cuda_12_install_suits_it_until_a_cuda_13_package_is_added(old_driver, installed):
    installed.clear()
    installed["cuda-bindings"] = "12.9.4"
    assert gpu.select_gpu("cuda").target == "sm89"
    installed["tensorrt-cu13"] = "11.4.0.106"
    with pytest.raises(trtbuild.DeviceError, match=r"packages here \(tensorrt-cu13 11.4.0.106\)"):
        gpu.select_gpu("cuda")


def test_a_driver_before_cuda_12_must_be_updated(simulated):
    simulated.change(driver=11040)
    with pytest.raises(trtbuild.DeviceError, match=r"\(CUDA 11.4\) is too old. Update it to r580 .* r535"):
        gpu.select_gpu("cuda")


@pytest.mark.parametrize(
    ("flavor", "module", "refused", "oldest"),
    [("tensorrt", "tensorrt", "10.7.0", "10.8"), ("rtx", "tensorrt_rtx", "1.5.0.114", "1.6")],
)
def test_an_old_release_is_refused_by_name(simulated, monkeypatch, flavor, module, refused, oldest):
    simulated.change(tensorrt=True)
    monkeypatch.setattr(importlib.import_module(module), "__version__", refused)
    with pytest.raises(
        trtbuild.BuildError, match=f"{flavor} {refused} is too old: .* needs {oldest} or later"
    ):
        Toolkit(flavor)
    for accepted in (f"{oldest}.0.43", "10.16.1.11"):
        monkeypatch.setattr(importlib.import_module(module), "__version__", accepted)
        assert Toolkit(flavor).version == accepted


def test_jetpack_6_is_told_that_pip_will_not_help(simulated, monkeypatch, tmp_path):
    simulated.change(tensorrt=True)
    monkeypatch.setattr(importlib.import_module("tensorrt"), "__version__", "10.3.0")
    monkeypatch.setattr(flavors, "_JETPACK_MARK", tmp_path)
    with pytest.raises(trtbuild.BuildError, match=r"10.3.0 is too old.*JetPack 6 cannot be upgraded"):
        Toolkit("tensorrt")
