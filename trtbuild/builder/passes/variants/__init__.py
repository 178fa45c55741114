"""Rewrites of a lowered graph that keep its answer. Only a GPU can show whether one is faster, so `tune` tries them.

Each returns the graph itself if it finds nothing to do.
"""

from trtbuild.builder.passes.variants.candidates import boxes_at_candidates
from trtbuild.builder.passes.variants.convolutions import fusable_silu, merge_siblings

# In the order that they apply: the first two look for activations that the last one spells out.
REWRITES = {
    "merged siblings": merge_siblings,
    "boxes at candidates": boxes_at_candidates,
    "fusable SiLU": fusable_silu,
}
