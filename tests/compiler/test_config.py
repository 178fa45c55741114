"""What the builder is told, and what TensorRT says back."""

import logging
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.graphs import document, node
from trtbuild.builder.compiler import resolve_toolchain, toolkit
from trtbuild.builder.compiler.config import configure
from trtbuild.builder.compiler.plan import empty_network
from trtbuild_api.cli.progress import show_warnings
from trtbuild_api.service.settings import Settings

VARIABLE = "TRTBUILD_BUILD_WORKSPACE_MB"
X = np.zeros((1, 4), np.float32)


def workspace(flavor):
    toolchain = resolve_toolchain(trtbuild.BuildOptions(flavor=flavor))
    with empty_network(toolchain) as net:
        return configure(net, {}, toolchain).get_memory_pool_limit(net.trt.MemoryPoolType.WORKSPACE)


def test_tensorrt_gets_a_third_of_the_gpu_unless_the_setting_says_otherwise(simulated, monkeypatch):
    simulated.change(tensorrt=True, memory=6 << 30)
    assert workspace("tensorrt") == 2 << 30 < workspace("rtx")
    monkeypatch.setenv(VARIABLE, "300")
    assert workspace("tensorrt") == workspace("rtx") == 300 << 20


def test_the_real_builder_keeps_to_the_bound_and_the_error_names_it(monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    with pytest.raises(trtbuild.BuildError, match=f"workspace limit.*Raise {VARIABLE}"):
        trtbuild.build(shapes.WEIGHTS, size=640, max_batch=4, verify=False)


@pytest.mark.parametrize("value", ["0", "-1", "2GB"])
def test_a_bad_bound_stops_a_build_and_the_service(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(trtbuild.InputError, match=f"{VARIABLE} must be a positive whole number"):
        workspace("rtx")
    with pytest.raises(trtbuild.InputError, match=VARIABLE):
        Settings.read()


def built_on_an_l40s_and_loaded_on_an_l4(simulated, caplog):
    """TensorRT's warnings from each step."""
    simulated.change(gpus=["L40S"], tensorrt=True)
    with caplog.at_level(logging.WARNING, "trtbuild.tensorrt"):
        bundle = trtbuild.build(document({"x": X}, node("relu", "x")), flavor="tensorrt")
        building = " ".join(caplog.messages)
        caplog.clear()
        simulated.change(gpus=["L4"])
        trtbuild.load(bundle, "cuda").close()
    return building, " ".join(caplog.messages)


def test_a_plan_suits_other_gpus_of_its_compute_capability(simulated, caplog):
    assert built_on_an_l40s_and_loaded_on_an_l4(simulated, caplog) == ("", "")


def test_on_10_8_it_suits_one_model_and_both_steps_warn(simulated, caplog, monkeypatch):
    simulated.change(tensorrt=True)
    monkeypatch.setattr(toolkit("tensorrt"), "release", (10, 8))
    building, loading = built_on_an_l40s_and_loaded_on_an_l4(simulated, caplog)
    assert "suits only the Simulated L40S" in building
    assert "different models of devices" in loading


def test_jetson_is_not_asked_for_hardware_compatibility(simulated):
    simulated.change(tensorrt=True)
    toolchain = replace(resolve_toolchain(trtbuild.BuildOptions(flavor="tensorrt")), targets=("sm110",))
    with empty_network(toolchain) as net:
        assert configure(net, {}, toolchain).hardware_compatibility_level.name == "NONE"


def test_a_warning_reaches_a_program_that_sets_up_no_log():
    script = "from trtbuild.builder.compiler import toolkit; "
    script += "log = toolkit('rtx').logger; log.log(log.WARNING, 'careful')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "careful\n")


def test_commands_print_warnings_as_text_and_leave_errors_to_their_last_message(monkeypatch, capsys):
    monkeypatch.setattr(logging, "lastResort", None)
    monkeypatch.setattr(logging.getLogger("trtbuild.tensorrt"), "propagate", False)  # hides pytest's handlers
    show_warnings()
    logger = toolkit("rtx").logger
    for severity in (logger.INFO, logger.WARNING, logger.ERROR):
        logger.log(severity, "layer \x1b[2J")
    assert capsys.readouterr().err == "warning: layer \\x1b[2J\n"
