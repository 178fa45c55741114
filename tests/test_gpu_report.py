"""The report is whole however the run ends. Its steps here are one-line programs, on an invented machine."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_report import run as running
from benchmarks.gpu_report.run import ROOT, Run
from benchmarks.gpu_report.steps import STEPS, Step, arguments
from tests.support.server import wait_for

HANG = "import os, time; print(os.getpid()); time.sleep(600)"


def probe(simulated=False):
    return ["-c", f"print({json.dumps({'gpus': [{'name': 'Invented'}], 'simulated': simulated})!r})"]


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Each step's `command` is a program."""
    monkeypatch.setattr(running, "arguments", lambda step, _: ["-c", step.command])

    def report(*steps, minutes=10, machine=None):
        Run(steps, [], tmp_path / "report.json", minutes).run(machine or probe())
        return json.loads((tmp_path / "report.json").read_bytes())

    return report


def outcomes(report):
    return [(name, step["outcome"]) for name, step in report["steps"].items()]


def test_what_has_never_run_goes_first_and_no_step_ends_the_run(report):
    written = report(
        Step("old", 3, command="import os; print(os.getcwd() + '/a.py')", has_run=True),
        Step("crash", 3, command="import os; os.kill(os.getpid(), 9)"),
        Step("hang", 0.001, command=HANG),
        Step("fail", 3, command="raise SystemExit('why')"),
    )
    assert outcomes(written) == [
        ("crash", "crashed"),
        ("hang", "timed out"),
        ("fail", "failed"),
        ("old", "passed"),
    ]
    assert (written["device"], written["outcome"]) == ("Invented", "failed")
    assert [written["steps"][name]["output"] for name in ("fail", "old")] == [["why"], ["a.py"]]


def test_tests_are_listed_and_skipping_all_is_no_pass(report):
    lines = "a.py::test_x[b c] PASSED\na.py::test_y SKIPPED (no data)"
    written = report(
        Step("some", 3, tests="a.py", command=f"print({lines!r})"),
        Step("none", 3, tests="b.py", command="print('b.py::test_z SKIPPED (no data)')"),
    )
    assert outcomes(written) == [("some", "passed"), ("none", "skipped")]
    assert written["steps"]["some"]["tests"] == {"a.py::test_x[b c]": "passed", "a.py::test_y": "skipped"}


def test_the_budget_cuts_one_step_short_and_leaves_the_rest(report, monkeypatch):
    real, readings = running.time.monotonic, []

    def start_the_clock(step, _):
        readings.append(step)
        return ["-c", HANG]

    def clock():
        """Once the first step starts, each reading is a minute later."""
        readings.extend(readings[:1])
        return real() + 60 * len(readings)

    monkeypatch.setattr(running, "arguments", start_the_clock)
    monkeypatch.setattr(running, "time", type("Time", (), {"monotonic": staticmethod(clock)}))
    written = report(Step("long", 60), Step("next", 60), minutes=5)
    assert outcomes(written) == [("long", "cut short"), ("next", "not run")]
    assert written["outcome"] == "out of time"


def test_a_rehearsal_says_so_and_times_nothing(report):
    written = report(Step("test", 3), Step("speed", 3, is_benchmark=True), machine=probe(simulated=True))
    assert written["device"].startswith("SIMULATED")
    assert outcomes(written) == [("test", "passed"), ("speed", "skipped")]


def test_a_benchmark_with_no_data_is_skipped(report, monkeypatch, tmp_path):
    monkeypatch.setattr(running, "DATA", tmp_path / "absent")
    written = report(Step("speed", 3, needs_data=True))
    assert (written["outcome"], outcomes(written)) == ("skipped", [("speed", "skipped")])


def test_a_driver_that_fails_is_reported(report):
    written = report(Step("test", 3), machine=["-c", "raise SystemExit('it does not start')"])
    assert (written["outcome"], written["machine"]) == ("no GPU", {"error": ["it does not start"]})
    assert outcomes(written) == [("test", "not run")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda x: x.name)
def test_a_signal_leaves_a_report_and_no_process(number, tmp_path):
    (script := tmp_path / "hang.py").write_text(HANG)
    program = f"""
from benchmarks.gpu_report import __main__ as command, run, steps
command.STEPS = [steps.Step("hang", 9, command="hang.py"), steps.Step("next", 9)]
run.ROOT, run.Run.run.__defaults__ = {str(script.parent)!r}, ({probe()!r},)
command.main()"""
    path = tmp_path / "report.json"
    with subprocess.Popen([sys.executable, "-c", program, "--output", path], cwd=ROOT) as process:
        try:
            said = wait_for(
                lambda: path.exists() and json.loads(path.read_bytes())["steps"]["hang"].get("output")
            )
            step = psutil.Process(int(said[0]))
        finally:
            process.send_signal(number)
    written, killed = json.loads(path.read_bytes()), number == signal.SIGKILL
    assert written["outcome"] == ("unfinished" if killed else f"stopped by {number.name}")
    assert outcomes(written) == [("hang", "running" if killed else "cut short"), ("next", "not run")]
    wait_for(lambda: not is_alive(step))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_each_test_file_is_in_exactly_one_step():
    commands = [arguments(step, STEPS) for step in STEPS if step.tests]
    assert all((ROOT / path).exists() for step in STEPS for path in step.tests.split())
    for file in (path.relative_to(ROOT) for path in ROOT.glob("tests/**/test_*.py")):
        holders = {str(path) for path in (file, *Path(file).parents)}
        ignores = {f"--ignore={path}" for path in holders}
        assert sum(bool(holders & {*words}) and not ignores & {*words} for words in commands) == 1, file
