"""Read and lower one model for each line of input, under caps on time and memory, and say how it ended."""

import json
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import trtbuild
from trtbuild.builder.frontends.read import read_model
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.core.bundle.options import BuildOptions

CPU_SECONDS, WALL_SECONDS, SPARE_BYTES = 10, 180, 1 << 30


class Overtime(BaseException):
    """Not an `Exception`, so that no reader can take it for damage."""


def overtime(*_):
    raise Overtime


def outcome(model, weights, options):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # a busy machine does not count against the reader
    signal.alarm(WALL_SECONDS)
    try:
        source = read_model(model, BuildOptions.parse(options), weights)
        for_tensorrt(source.graph, source.options)
    except trtbuild.TrtbuildError:
        return "refused"
    except (Exception, Overtime):
        return traceback.format_exc(limit=-3)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
    return "accepted"


if __name__ == "__main__":
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    signal.signal(signal.SIGPROF, overtime)
    signal.signal(signal.SIGALRM, overtime)
    warnings.simplefilter("error", RuntimeWarning)
    for line in sys.stdin:
        print(json.dumps(outcome(*json.loads(line))), flush=True)
