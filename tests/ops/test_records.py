"""Every op has all of its parts, and they agree on its attributes."""

import dataclasses
import inspect

import pytest

from trtbuild.builder.graph import Trait
from trtbuild.builder.graph.op import never
from trtbuild.builder.ops import OPS
from trtbuild.builder.reference.meanings.primitives import MEANINGS

REPLACED_BY_A_PASS = {"decode", "detect"}
# A result that describes the batch, or reads across it, has no row for each request.
MIX_ROWS = {
    "shape", "positions", "Shape", "Rank", "Size", "PriorBox",
    "TensorAsStrided", "Raster", "PoolingModuleNoProj", "SimpleUpsample",
}  # fmt: skip


def keywords(function):
    """`None` if it takes any, or does not say."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


def missing_parts(op, meanings):
    attributes = keywords(op.rule)
    if not (op.lower or op.expand or op.name in REPLACED_BY_A_PASS):
        yield "a lowering"
    elif op.lower and keywords(op.lower) not in (None, attributes):
        yield "the rule's attributes in its lowering"
    if op.name not in meanings:
        yield "a torch meaning"
    elif (taken := keywords(meanings[op.name])) is not None and not attributes <= taken:
        yield "the rule's attributes in its torch meaning"
    if op.keeps_rows is never and op.name not in MIX_ROWS:
        yield "an answer on batching"
    if op.folds is not never and not op.compute:
        yield "a numpy form to fold with"
    if op.has(Trait.AXIS) and "axis" not in attributes:
        yield "an axis"
    if op.plugin and not (op.expand or op.has(Trait.INTERNAL)):
        yield "a decomposition"


def test_every_op_has_all_of_its_parts():
    assert {name: parts for name, op in OPS.items() if (parts := list(missing_parts(op, MEANINGS)))} == {}
    assert MEANINGS.keys() == OPS.keys()


@pytest.mark.parametrize(
    ("name", "change", "part"),
    [
        ("softmax", {"lower": None}, "a lowering"),
        ("softmax", {"lower": lambda net, node: None}, "the rule's attributes in its lowering"),
        ("softmax", {"name": "log_softmax"}, "a torch meaning"),
        ("softmax", {"keeps_rows": never}, "an answer on batching"),
        ("add", {"compute": None}, "a numpy form to fold with"),
        ("Stack", {"expand": None}, "a decomposition"),
    ],
)
def test_a_missing_part_is_found(name, change, part):
    assert list(missing_parts(dataclasses.replace(OPS[name], **change), MEANINGS)) == [part]
