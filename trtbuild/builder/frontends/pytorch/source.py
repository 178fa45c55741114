"""A source from a module, an ExportedProgram, a model's folder, or a state dict and its architecture's name."""

import copy
import difflib
import importlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from trtbuild.builder.frontends.checkpoints.checkpoint import read_checkpoint
from trtbuild.builder.frontends.onnx.description import METADATA_KEY, Description
from trtbuild.builder.frontends.onnx.read import from_onnx, refuse_options
from trtbuild.builder.frontends.onnx.sizing import sized
from trtbuild.builder.frontends.pytorch.export import export_module, export_program
from trtbuild.builder.frontends.pytorch.files import CONFIG, PROCESSOR, read_config, read_tensors, unpacked
from trtbuild.builder.frontends.pytorch.loading import Loaded, blamed_on_input
from trtbuild.builder.frontends.pytorch.quantized import freeze_scales
from trtbuild.builder.frontends.pytorch.references import plain_name
from trtbuild.builder.frontends.source import Source
from trtbuild.builder.passes.sizes import Size, size_range
from trtbuild.core.bundle.notation import Side
from trtbuild.core.bundle.options import BuildOptions, Needs
from trtbuild.core.errors import InputError, VerificationError
from trtbuild.core.heads import HEAD_FORMATS
from trtbuild.core.install import require_extra

_LIBRARIES = ("torchvision", "timm")


def from_python(model: Any, options: BuildOptions) -> Source:
    refuse_options(options)
    if isinstance(model, torch.export.ExportedProgram):
        return _source(export_program(model), options)
    if not options.shapes and not (options.size or options.max_size):
        raise InputError(
            'A module does not know its inputs. Give shapes="x:1..8x3x224x224", with the names of its forward\'s '
            "arguments, or size=224 for one batch of RGB images."
        )
    first = next(iter(inspect.signature(model.forward).parameters), "x")
    shapes = options.shapes or {first: _image_shape(options, options.size or options.max_size)}
    with blamed_on_input("The module cannot be copied"):
        own = freeze_scales(copy.deepcopy(model).cpu().float().eval())
    return _source(export_module(own, shapes), options)


def from_folder(path: Path, options: BuildOptions) -> Source:
    refuse_options(options)
    with unpacked(path) as folder:
        config, tensors = read_config(folder / CONFIG), read_tensors(folder)
        processor = read_config(folder / PROCESSOR) if (folder / PROCESSOR).is_file() else None
    with blamed_on_input(f"{CONFIG} does not describe a model that can be made"):
        if config.get("model_type", "timm_wrapper") != "timm_wrapper":
            require_extra("models", "A Hugging Face model", "transformers", "timm", "torchvision")
            from trtbuild.builder.frontends.pytorch import hugging_face

            loaded = hugging_face.from_config(config, processor, tensors, options.head == "embedding")
        elif "architecture" in config:
            loaded = _library("timm").from_config(config, tensors, options.size, options.head == "embedding")
        else:
            raise InputError(
                f"{CONFIG} has no model_type, as transformers writes, or architecture, as timm does."
            )
    return _from_loaded(loaded, options)


def from_state_dict(weights: Path | Mapping[str, Any], options: BuildOptions) -> Source:
    """`family` is the architecture, with or without `torchvision/` or `timm/` before it."""
    refuse_options(options, family=True)
    prefix, _, name = str(options.family).partition("/")
    libraries, name = ([prefix], name) if prefix in _LIBRARIES else (_LIBRARIES, str(options.family))
    name, tensors, misfits = plain_name(name, "family"), read_checkpoint(weights).root.state_dict(), []
    for library in libraries:
        if not (loader := _library(library)).has_model(name):
            continue
        try:
            with blamed_on_input(f"{library} cannot make {name}"):
                loaded = loader.from_name(name, tensors, options.size, options.head == "embedding")
        except InputError as error:
            misfits.append(str(error))
            continue
        described = loaded.description.model_copy(update={"family": f"{library}/{name}"})
        return _from_loaded(loaded._replace(description=described), options)
    raise InputError("\n".join(misfits) or _unknown(name, libraries))


def _library(name: str) -> Any:
    require_extra("models", f"A {name} model", name)
    return importlib.import_module(f"trtbuild.builder.frontends.pytorch.{name}_models")


def _unknown(name: str, libraries: Any) -> str:
    known = [each for library in libraries for each in _library(library).model_names()]
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"Unknown family {name!r}: it is not a YOLO family, or a classifier of {' or '.join(libraries)}.{hint}"


def _from_loaded(loaded: Loaded, options: BuildOptions) -> Source:
    options.refuse(Needs.TENSORS, "this model takes images, so use size and max_batch.")
    if options.head in HEAD_FORMATS and HEAD_FORMATS[options.head].task != (
        task := loaded.description.format.task
    ):
        raise InputError(f"head={options.head}: this model's task is {task}. Leave it out.")
    description = _compared(loaded, options)
    shape = _image_shape(sized(description, options), description.size)
    model = export_module(loaded.module.eval(), {"images": shape}, loaded.outputs)
    model.metadata_props[METADATA_KEY] = description.model_dump_json()
    return _source(model, options)


def _compared(loaded: Loaded, options: BuildOptions) -> Description:
    """Refuses preprocessing that is not the library's, unless the user has chosen it or turned checks off."""
    description = loaded.description
    with blamed_on_input(f"{loaded.processor.name} cannot be followed"):
        difference = loaded.processor.difference(description.preparation or {})
    if difference and options.verify and not options.fit:
        raise VerificationError(
            f"{difference} To build it anyway, set fit. For its answers, prepare images with it and use infer."
        )
    return description.model_copy(
        update={"assumptions": (*description.assumptions, *filter(None, [difference]))}
    )


def _image_shape(options: BuildOptions, default: Size | None) -> tuple[Side, ...]:
    assert default
    sizes = size_range(options, default)
    spans = [options.batch, (3, 3, 3), *zip(sizes.min_size, sizes.size, sizes.max_size, strict=True)]
    return tuple(span[0] if span[0] == span[2] else span for span in spans)


def _source(model: ir.Model, options: BuildOptions) -> Source:
    return from_onnx(ir.to_proto(model).SerializeToString(), options)
