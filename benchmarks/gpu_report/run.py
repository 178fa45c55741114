"""Run the steps, and keep the report's file up to date, so that it is whole whenever the run ends.

A step has `passed` or `failed` by its exit status, and is `skipped` if it had nothing that could run. It has `crashed`
or `timed out` if a signal or its own limit ended it, and the next still runs. It is `cut short` or `not run` if the
budget ran out, and stays `running` if this process was killed.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.common import DATA, NO_DATA
from benchmarks.gpu_report.steps import Step, arguments
from tests.support.services import tethered
from trtbuild.core.files import write_file

ROOT = Path(__file__).parents[2]
MACHINE = ("-m", "benchmarks.gpu_report.machine")
_TEST = re.compile(r"^(\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", re.MULTILINE)
_KEPT_LINES, _GRACE_SECONDS, _PROBE_SECONDS = 400, 10, 120
_NO_TESTS = 5  # pytest's exit status


class Run:
    def __init__(self, table: Sequence[Step], names: Sequence[str], path: Path, minutes: float) -> None:
        """With no `names`, all of `table`."""
        self._table, self._path, self._deadline = table, path, time.monotonic() + 60 * minutes
        self._steps = sorted((x for x in table if not names or x.name in names), key=lambda x: x.has_run)
        self._stopped_by: str | None = None
        self.report: dict[str, Any] = {
            "device": "unknown",
            "outcome": "unfinished",
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "budget_minutes": minutes,
            "commit": _git("describe", "--always", "--abbrev=40", "--dirty"),
            "machine": {},
            "steps": {step.name: {"outcome": "not run"} for step in self._steps},
        }

    def stop(self, number: int, _frame: object = None) -> None:
        """A signal handler."""
        self._stopped_by = signal.Signals(number).name

    def run(self, probe: Sequence[str] = MACHINE) -> str:
        """Returns the outcome."""
        self._save()
        if self._find_gpu(probe):
            for step in self._steps:
                if self._stopped_by or time.monotonic() >= self._deadline:
                    break
                self._run_step(step, record := self.report["steps"][step.name])
                print(f"{step.name}: {record['outcome']}", file=sys.stderr)
            self.report["outcome"] = self._outcome()
        self._save()
        return str(self.report["outcome"])

    def _outcome(self) -> str:
        outcomes = {record["outcome"] for record in self.report["steps"].values()}
        if self._stopped_by:
            return f"stopped by {self._stopped_by}"
        if outcomes & {"failed", "crashed", "timed out"}:
            return "failed"
        if outcomes & {"not run", "cut short"}:
            return "out of time"
        return "passed" if "passed" in outcomes else "skipped"

    def _find_gpu(self, probe: Sequence[str]) -> bool:
        status, output = self._watch(probe, time.monotonic() + _PROBE_SECONDS, lambda _: None)
        found = re.search(r"^{.*", output, re.MULTILINE) if status == 0 else None
        machine = self.report["machine"] = json.loads(found[0]) if found else {"error": output.splitlines()}
        if not machine.get("gpus"):
            self.report["outcome"] = f"stopped by {self._stopped_by}" if self._stopped_by else "no GPU"
            return False
        names = ", ".join(gpu["name"] for gpu in machine["gpus"])
        self.report["device"] = f"SIMULATED, not a GPU's results: {names}" if machine["simulated"] else names
        return True

    def _run_step(self, step: Step, record: dict[str, Any]) -> None:
        if step.is_benchmark and not step.rehearses and self.report["machine"]["simulated"]:
            record.update(outcome="skipped", output=["This benchmark needs a real GPU."])
            return
        if step.needs_data and not DATA.is_dir():
            record.update(outcome="skipped", output=[NO_DATA])
            return
        command, start = arguments(step, self._table), time.monotonic()
        if step.tests and self.report["machine"]["simulated"]:
            command += ["-m", "not hardware"]
        record.update(outcome="running", command=" ".join(["python", *command]))

        def note(output: str) -> None:
            record["seconds"] = round(time.monotonic() - start, 1)
            if step.tests:
                tests = {test: verdict.lower() for test, verdict in _TEST.findall(output)}
                record.update(counts=Counter(tests.values()), tests=tests)
            lines = [line for line in output.splitlines() if not _TEST.match(line)]
            record.update(lines_left_out=max(len(lines) - _KEPT_LINES, 0), output=lines[-_KEPT_LINES:])
            self._save()

        note("")
        own_deadline = start + 60 * step.minutes
        status, output = self._watch(command, min(own_deadline, self._deadline), note)
        note(output)
        if status is None:
            is_own_fault = not self._stopped_by and own_deadline < self._deadline
            record["outcome"] = "timed out" if is_own_fault else "cut short"
        else:
            record.update(outcome=_verdict(step, status, record), exit_status=status)
        self._save()

    def _watch(
        self, command: Sequence[str], deadline: float, note: Callable[[str], None]
    ) -> tuple[int | None, str]:
        """The exit status, or `None` if it had to be stopped, and the output, which `note` gets as it grows."""
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        with (
            tempfile.NamedTemporaryFile() as log,
            tethered([sys.executable, *command], log, cwd=ROOT, env=environment) as process,
        ):
            size, status = 0, None
            while status is None and not self._stopped_by and time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(0.2)
                if size != (size := Path(log.name).stat().st_size):
                    note(_read(log.name))
            if status is None:
                process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
            return status, _read(log.name)

    def _save(self) -> None:
        write_file(self._path, json.dumps(self.report, indent=1).encode())


def _verdict(step: Step, status: int, record: dict[str, Any]) -> str:
    if status < 0:
        return "crashed"
    if step.tests and status in (0, _NO_TESTS):
        return "passed" if record["counts"]["passed"] else "skipped"
    return "failed" if status else "passed"


def _read(log: str) -> str:
    """Without the folders that name the user."""
    text = Path(log).read_text(errors="replace")
    return text.replace(f"{ROOT}/", "").replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/")


def _git(*words: str) -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            ["git", *words], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return "unknown: this is not a git checkout"
