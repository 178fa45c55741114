"""How a detector's head is decoded, as a bundle's manifest records it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

HEAD_TENSORS = ("box_logits", "class_logits", "anchors", "extra_logits")
"""The outputs of a head plan that the selection kernel reads. Only the anchors have no batch axis."""


class Head(BaseModel):
    """What a head gives for each anchor. The defaults describe one that the model has decoded itself."""

    model_config = ConfigDict(frozen=True)

    boxes: Literal["corners", "distances"] = "corners"
    """In pixels, with the extra decoded too; or from the anchor to each side, in strides."""
    bins: int = 0
    """Of each distance. With several, it is the mean of their distribution."""
    logits: bool = False
    """Otherwise the classes' scores are probabilities."""
    extra: str | None = None
    """The output that each box has beside its score and label."""
    extra_shape: tuple[int, ...] = ()
    direct: bool = False
    """The extra is in strides or radians as it stands. See the `decode` op."""
    end_to_end: bool = False
    """It gives one box for each object, and so needs no NMS."""
    keeps_empty_masks: bool = False
    """Bundles from before format 3 report a detection whose mask has no pixel."""
