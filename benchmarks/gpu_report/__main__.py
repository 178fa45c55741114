"""`python -m benchmarks.gpu_report [STEP ...]`. Exits with 1 unless the outcome is `passed`."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu_report.run import Run
from benchmarks.gpu_report.steps import STEPS
from trtbuild import TrtbuildError


def main() -> None:
    known = [step.name for step in STEPS]
    parser = argparse.ArgumentParser(
        "gpu_report", description="Run the GPU tests and benchmarks, and report."
    )
    parser.add_argument("steps", nargs="*", help=f"Default: all, which are {', '.join(known)}.")
    parser.add_argument("--minutes", type=float, default=30, help="The time budget. Default: 30.")
    parser.add_argument("--output", type=Path, default="gpu-report.json", help="Default: gpu-report.json.")
    asked = parser.parse_args()
    if unknown := [name for name in asked.steps if name not in known]:
        parser.error(f"there is no step {unknown[0]!r}. The steps are {', '.join(known)}.")
    if not 0 < asked.minutes < float("inf"):
        parser.error("--minutes must be a number above 0.")
    run = Run(STEPS, asked.steps, asked.output, asked.minutes)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, run.stop)
    try:
        outcome = run.run()
    except (OSError, TrtbuildError) as error:
        sys.exit(f"error: {error}")
    print(f"Device: {run.report['device']}. Outcome: {outcome}. The report is {asked.output}.")
    sys.exit(outcome != "passed")


if __name__ == "__main__":
    main()
