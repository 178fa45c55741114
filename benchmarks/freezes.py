"""Freeze each part of a cluster at random moments under load: `python -m benchmarks.freezes`."""

import os
import sys

from tests.cluster.freezes import freezes
from tests.support.services import AWS_SETTINGS

if __name__ == "__main__":
    os.environ.update(AWS_SETTINGS)
    print(report := freezes(50), f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores", sep="\n")
    sys.exit(not report.met)
