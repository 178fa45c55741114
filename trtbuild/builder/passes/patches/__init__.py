"""Run a graph's first layers tile by tile, with exact halos, and the rest whole."""

from trtbuild.builder.passes.patches.cut import choose_stage
from trtbuild.builder.passes.patches.report import Comparison, compare, patch_notes
from trtbuild.builder.passes.patches.stage import Stage
from trtbuild.builder.passes.patches.tiles import tile

__all__ = ["Comparison", "Stage", "choose_stage", "compare", "patch_notes", "tile"]
