"""`decode` and `detect` for any head, including one that has made its own corners and probabilities."""

from typing import Any

import torch
from torch import Tensor

from trtbuild.builder.reference.meanings import detection


def decode(*head: Tensor, decoded: bool = False, **attrs: Any) -> list[Tensor]:
    return list(head) if decoded else detection.decode(*head, **attrs)


def detect(*head: Tensor, decoded: bool = False, **attrs: Any) -> list[Tensor]:
    if decoded:  # corners are distances from an anchor at the origin, with a stride of 1
        boxes, scores = head
        origins = torch.tensor([0.0, 0, 1]).expand(boxes.shape[1], 3)
        head = boxes * torch.tensor([-1, -1, 1, 1]), scores.logit(), origins
    return detection.detect(*head, **attrs)
