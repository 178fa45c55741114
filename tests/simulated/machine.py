"""What the simulated machine is like, and what it has counted. Both live in a folder that its processes share."""

import json
import mmap
import os
import uuid
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tests.simulated.faults import FAULTS
from tests.simulated.lock import LOCK

VARIABLE = "SIMULATED_GPU"
SITE = Path(__file__).with_name("site")
CAPABILITIES = {"T4": 75, "A100": 80, "A10": 86, "L4": 89, "L40S": 89, "H100": 90, "RTX 5090": 120}
_NAME_BYTES, _MOST_COUNTERS = 56, 256


@dataclass(frozen=True)
class Settings:
    gpus: tuple = ("L4",)
    """Keys of `CAPABILITIES`. The driver calls each "Simulated L4" and so on."""
    driver: int = 13000
    """As `cuDriverGetVersion` gives it. Below 13000, TensorRT's `Builder` and `Runtime` fail to start."""
    memory: int = 8 << 30
    """Bytes on each GPU. Each process has all of them to itself."""
    tensorrt: bool = False
    """Whether the `tensorrt` flavour is installed. TensorRT-RTX always is."""
    tensorrt_version: str = "11.4.0.106"
    """A process reads it once, so change it only for a child."""
    nvjpeg: bool = True
    """Whether nvJPEG starts."""
    nvjpeg_version: tuple = (13, 0, 0)
    jpeg_hardware: bool = False
    """Whether the GPU has a hardware JPEG decoder."""
    nvdec_width: int = 4096
    """The widest video that NVDEC takes. 0 is as if the driver had no libnvcuvid."""
    nvdec_swaps_chroma: bool = False
    context_bytes: int = 64 << 10
    """The device memory that an execution context takes, beside its scratch memory."""
    graph_bytes: int = 16 << 10
    """The device memory that an instantiated graph takes."""
    aux_streams: int = 1
    """How many auxiliary streams an engine uses, if its builder allowed so many. Read when the engine loads."""
    capturable: bool = True
    """Whether engines can be captured in a CUDA graph."""
    seed: int = 0
    """Decides the order of a kernel's blocks, and of each block's threads."""
    wrong: str | None = None
    """A key of `faults.FAULTS`."""
    wrong_by: float = 0
    """Engines add this to every floating-point output."""
    wrong_at_batch: int | None = None
    """If given, they do so only when their first input has this many rows."""
    wrong_at_side: int | None = None
    """Likewise, when it has this height or width."""
    wrong_with: str | None = None
    """Likewise, when their plan has this among its `traits`."""
    pace: dict | None = None
    """If given, time passes only as engines run: 100 ms each, times the factor here for each of the plan's `traits`."""
    fatal: bool = False
    """Every call on a context fails with an illegal address."""
    idle: bool = False
    """Work is checked and counted but never done, and memory reads as zeros: for timing the host's side."""
    evaluator: str | None = None
    """A Python with torch, in whose process engines compute. They can then have no plugin layers."""
    plans: str = "plans"
    """The folder, from the machine's own, that holds the network of each plan."""

    def __post_init__(self):
        if self.wrong is not None and self.wrong not in FAULTS:
            raise ValueError(f"There is no fault {self.wrong!r}: use one of {list(FAULTS)}")


def write_atomically(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(uuid.uuid4().hex)
    scratch.write_bytes(content)
    scratch.replace(path)


def _mapped(path, size):
    with path.open("a+b") as file:
        file.truncate(size)
        return memoryview(mmap.mmap(file.fileno(), size))


class Machine:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        (self.folder / "counts").mkdir(parents=True, exist_ok=True)
        self._revision = _mapped(self.folder / "revision", 8).cast("q")
        self._read_at, self._settings = None, Settings()
        self._tally, self._counters = None, {}

    @property
    def settings(self):
        if self._read_at != (revision := self._revision[0]):
            if (path := self.folder / "settings.json").exists():
                self._settings = Settings(**json.loads(path.read_text()))
            self._read_at = revision
        return self._settings

    @property
    def plans(self):
        return self.folder / self.settings.plans

    @property
    def environment(self):
        """The variables that give a child process this machine."""
        others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        return {
            VARIABLE: str(self.folder),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys([str(SITE), *others])),
        }

    def change(self, **settings):
        """Processes that are already running see it at their next call."""
        content = json.dumps(asdict(replace(self.settings, **settings)))
        write_atomically(self.folder / "settings.json", content.encode())
        self._revision[0] += 1

    def count(self, name, amount=1):
        with LOCK:
            if name not in self._counters:
                self._counters[name] = self._new_counter(name)
            self._counters[name][0] += amount

    def counts(self):
        """Totals over every process, by the name of each call, and of each kind of work done or bytes moved."""
        totals, size = Counter(), _NAME_BYTES + 8
        for path in (self.folder / "counts").iterdir():
            content = path.read_bytes()
            for entry in (content[at : at + size] for at in range(0, len(content), size)):
                if name := entry[:_NAME_BYTES].rstrip(b"\0").decode():
                    totals[name] += int.from_bytes(entry[_NAME_BYTES:], "little", signed=True)
        return totals

    def _new_counter(self, name):
        size = _NAME_BYTES + 8
        if self._tally is None:
            self._tally = _mapped(self.folder / "counts" / uuid.uuid4().hex, size * _MOST_COUNTERS)
        entry = self._tally[size * len(self._counters) :][:size]
        entry[: len(name)] = name.encode()
        return entry[_NAME_BYTES:].cast("q")


class Life:
    """Of an object that is counted as `counter` while it lives, and must be destroyed before its `parents`."""

    def __init__(self, machine, counter, parents=()):
        self._machine, self._counter, self._parents, self._children = machine, counter, parents, set()
        for parent in parents:
            parent._children.add(self)
        machine.count(counter)

    def end(self):
        if self._children:
            self._machine.count("destroyed out of order")
        for parent in self._parents:
            parent._children.discard(self)
        self._machine.count(self._counter, -1)


class State:
    """What this process sees."""

    machine = None
    """`None` while no GPU shows."""
    plans = None
    """Where builds leave their networks. It may be set while no GPU shows."""
