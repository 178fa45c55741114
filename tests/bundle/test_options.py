import subprocess
import sys
import typing

import pytest

from tests.support import shapes
from tests.support.graphs import document, node
from trtbuild import BuildOptions, InputError
from trtbuild.builder.frontends.read import read_model
from trtbuild.core.bundle.keywords import BuildKeywords
from trtbuild.core.bundle.options import Needs, Replaces


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return set(typing.get_args(annotation))
    return {choice for part in typing.get_args(annotation) for choice in choices(part)}


def test_the_keywords_of_build_are_the_options():
    keywords, fields = typing.get_type_hints(BuildKeywords), BuildOptions.model_fields
    assert list(keywords) == list(fields)
    for name, field in fields.items():
        assert choices(keywords[name]) == choices(field.annotation), name


def test_an_option_replaces_only_options():
    replaced = {name for names in BuildOptions.marks(Replaces).values() for name in names}
    assert replaced and replaced <= BuildOptions.model_fields.keys()


def test_an_option_that_does_not_apply_is_refused_unless_it_is_the_default():
    assert BuildOptions(max_batch=2).refuse(Needs.BOXES, "no boxes.") == ()
    assert BuildOptions(conf=0.25).refuse(Needs.BOXES, "no boxes.") == ("conf had no effect: no boxes.",)
    with pytest.raises(InputError, match=r"^iou: no boxes"):
        BuildOptions(conf=0.25, iou=0.5).refuse(Needs.BOXES, "no boxes.")


def test_a_source_notes_the_defaults_that_had_no_effect():
    notes = read_model(document({"x": [4]}, node("relu", "x")), BuildOptions(conf=0.25, head="auto")).notes
    assert [note.partition(":")[0] for note in notes] == ["head had no effect", "conf had no effect"]


def test_a_build_imports_only_its_own_frontend():
    script = f"""import sys, trtbuild.builder.stages
trtbuild.builder.stages.prepare({str(shapes.WEIGHTS)!r}, None, None, {{"verify": False, "size": 64}})
others = [f"trtbuild.builder.frontends.{{name}}" for name in ("onnx", "tensorflow", "graph_json")]
assert not sys.modules.keys() & {{"torch", "onnx", *others}}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
