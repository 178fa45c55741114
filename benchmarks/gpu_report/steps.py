"""What the report runs. To add to it, add a row.

A new test marked `gpu` needs none, because `other_tests` runs whatever no row names. Once a report shows that a step
has passed, set its `has_run` and update docs/gpu.md.

To rehearse with no GPU, which gives no figures and leaves out the tests marked `hardware`:

    SIMULATED_GPU=$(mktemp -d) PYTHONPATH=$PWD/tests/simulated/site make gpu-report REPORT_ARGS="doctor onnx"
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    name: str
    minutes: float
    """The most that it may take, so that one that hangs leaves time for the others."""
    tests: str = ""
    """Files and folders for `pytest --gpu`, less those inside them that another step names."""
    command: str = ""
    """Otherwise, Python's arguments."""
    has_run: bool = False
    """On a real GPU, as docs/gpu.md lists. What has not goes first."""
    is_benchmark: bool = False
    needs_data: bool = False
    rehearses: bool = False
    """A benchmark that also runs on the simulated device, where it gives no figures."""


def benchmark(
    name: str, minutes: float, *, has_run: bool = False, needs_data: bool = True, rehearses: bool = False
) -> Step:
    command = f"-m benchmarks {name}"
    return Step(
        name,
        minutes,
        command=command,
        has_run=has_run,
        is_benchmark=True,
        needs_data=needs_data,
        rehearses=rehearses,
    )


STEPS = (
    Step("main_job", 15, tests="tests/api/test_main_job.py", needs_data=True),
    Step("doctor", 2, command="-m trtbuild_api doctor"),
    Step("runtime", 8, tests="tests/runtime"),
    Step("plugins", 5, tests="tests/plugins"),
    Step("quantization", 4, tests="tests/quantize"),
    Step("onnx", 3, tests="tests/frontends/onnx"),
    Step("tensorflow", 6, tests="tests/frontends/tensorflow"),
    Step("passes", 8, tests="tests/passes"),
    Step("real_tasks", 8, tests="tests/test_real_tasks.py"),
    Step("other_tests", 15, tests="tests"),
    benchmark("gpu_engine", 10, rehearses=True),
    benchmark("gpu_ultralytics", 10, rehearses=True),
    benchmark("gpu_rect", 3, rehearses=True),
    benchmark("gpu_tune", 15, rehearses=True),
    benchmark("gpu_http", 6, rehearses=True),
    benchmark("gpu_tiles", 6, rehearses=True),
    benchmark("gpu_video", 8, rehearses=True),
    benchmark("accuracy", 8),
    Step("real_checkpoints", 8, tests="tests/test_real_checkpoints.py", has_run=True),
    Step("layers", 8, tests="tests/ops tests/passes/test_vectors.py", has_run=True),
    Step("kernel_tests", 4, tests="tests/plugins/test_kernels.py", has_run=True),
    benchmark("kernels", 4, has_run=True, needs_data=False),
)


def arguments(step: Step, table: Sequence[Step]) -> list[str]:
    """Python's arguments. Across the table, each test runs once."""
    if not step.tests:
        return step.command.split()
    own, named = step.tests.split(), [path for other in table for path in other.tests.split()]
    ignored = [f"--ignore={path}" for path in named if path.startswith(tuple(f"{x}/" for x in own))]
    line_for_each_test = ["-v", "--color=no", "-o", "console_output_style=classic"]
    return ["-m", "pytest", "--gpu", *line_for_each_test, "--tb=short", "-rP", *own, *ignored]
