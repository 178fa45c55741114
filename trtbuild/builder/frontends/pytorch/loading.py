"""What the libraries' loaders share: a loaded model, its weights' check, and the guard around the library."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from trtbuild.builder.architectures.module import unwrappings
from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.pytorch.comparison import Processor
from trtbuild.builder.frontends.pytorch.files import Tensors
from trtbuild.core.errors import InputError, TrtbuildError, listed

_MOST_LISTED = 8


class Loaded(NamedTuple):
    module: torch.nn.Module
    """It takes a batch of images, and returns `outputs`."""
    outputs: tuple[str, ...]
    description: Description
    processor: Processor


@contextmanager
def blamed_on_input(what: str) -> Iterator[None]:
    """A library that is given a stranger's settings raises every kind of error."""
    try:
        yield
    except (TrtbuildError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = " ".join(str(cause).split())[:600]
        raise InputError(f"{what}: {type(cause).__name__}: {reason}") from error


def as_torch(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {key: torch.from_numpy(np.array(x)) for key, x in tensors.items()}


def unwrapped(tensors: Tensors, module: torch.nn.Module) -> Mapping[str, Any]:
    """Without the prefixes of DataParallel, torch.compile or a trainer."""
    wanted = module.state_dict().keys()
    return max(unwrappings(tensors), key=lambda each: len(wanted & each.keys()))


def load_weights(module: torch.nn.Module, tensors: Tensors, name: str) -> None:
    given, wanted = unwrapped(tensors, module), module.state_dict()
    faults = [
        f"{key} is {list(given[key].shape)}, not {list(x.shape)}" if key in given else f"{key} is missing"
        for key, x in wanted.items()
        if not key.endswith("num_batches_tracked") and (key not in given or given[key].shape != x.shape)
    ]
    refuse_misfit(name, [*faults, *(f"{key[:120]} is not expected" for key in given if key not in wanted)])
    fitting = {key: x for key, x in given.items() if x.shape == wanted[key].shape}
    module.load_state_dict(as_torch(fitting), strict=False)


def refuse_misfit(name: str, faults: list[str]) -> None:
    if faults:
        raise InputError(listed(f"The weights are not those of {name}", faults, _MOST_LISTED))
