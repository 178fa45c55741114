"""On a test server's or worker's PYTHONPATH: stops each build short of TensorRT while the folder `HOLD_BUILDS` exists.

A small graph builds too fast to be caught from outside. Each held process leaves its id in the folder.
"""

import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path


def hold(record):
    if record.getMessage().startswith("Building with"):
        mark = Path(os.environ["HOLD_BUILDS"], str(os.getpid()))
        with suppress(FileNotFoundError):
            mark.touch()
        while mark.exists():
            time.sleep(0.05)
    return True


if "trtbuild_api.service.jobs.child" in sys.orig_argv:
    logging.getLogger("trtbuild.build").addFilter(hold)
