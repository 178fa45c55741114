"""Tell weight files apart by their content, and open each as plain data."""

import io
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from trtbuild.builder.frontends.checkpoints.inert_pickle import load_inert
from trtbuild.builder.frontends.checkpoints.tensors import (
    BFLOAT16,
    Array,
    TensorReader,
    from_bytes,
    storage_dtype,
)
from trtbuild.core.bundle.text import decode_text
from trtbuild.core.errors import InputError
from trtbuild.core.files import expansion_limit, open_archive, read_bytes, read_entry

_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE_STARTS = (b"\x80", b"(dp", b"}q", b"ccollections\n")  # protocols 0 and 1 have no header
_SAFETENSORS_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": BFLOAT16,
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?",
}  # fmt: skip
FREEZE_IT = (
    "Freeze the model with TensorFlow's convert_variables_to_constants_v2 and save the binary GraphDef"
)
SAVED_MODEL = f"a TensorFlow SavedModel, whose weights are stored apart from its graph. {FREEZE_IT}"
_VARINT = rb"[\x80-\xff]{0,4}[\x01-\x7f]"
# A node, its name, its op.
_FROZEN_GRAPH = re.compile(rb"\n%b\n%b[^\x00-\x1f]+(\x12|\Z)" % (_VARINT, _VARINT))
_NOT_WEIGHTS = "not weights: it is"
# What other files are, by their first bytes.
_OTHER_BINARY = {
    rb"\x08\x01\x12%b\n" % _VARINT: SAVED_MODEL,
    rb"(?s:.{4})TFL3": f"a TensorFlow Lite model. {FREEZE_IT}",
    rb"\x89HDF": f"an HDF5 (Keras) file. {FREEZE_IT}",
    rb"\xff\xd8\xff": f"{_NOT_WEIGHTS} a JPEG image",
    rb"\x89PNG": f"{_NOT_WEIGHTS} a PNG image",
    rb"\x1f\x8b": f"{_NOT_WEIGHTS} a gzip archive. Unpack it first",
    rb"\x93NUMPY": f"{_NOT_WEIGHTS} a single numpy array. Save named arrays with numpy.savez",
    rb"\x08": f"{_NOT_WEIGHTS} probably an ONNX model, which goes in model and holds its own",
    rb"[fpv]trt": f"{_NOT_WEIGHTS} a TensorRT plan. Use its bundle or its checkpoint",
}
_OTHER_TEXT = {
    "saved_model_schema_version": SAVED_MODEL,
    r"(\s|#[^\n]*\n)*node\s*:?\s*[{<]": (
        "a TensorFlow graph as text. Save it with tf.io.write_graph(..., as_text=False)"
    ),
    "version https://git-lfs": f"{_NOT_WEIGHTS} a Git LFS pointer. Run `git lfs pull` to get the real file",
    "<": f"{_NOT_WEIGHTS} an HTML or XML page, probably from a failed download. Download the file itself",
    "{": f"{_NOT_WEIGHTS} a JSON document. Graph JSON goes in model, and its tensors in weights",
}
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, safetensors.SafetensorError)
_FORMATS = "trtbuild reads .pt, .pth, .safetensors, .npz and pickled dicts of arrays."


def file_head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(256)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def is_frozen_graph(head: bytes) -> bool:
    """An ONNX model or a SavedModel starts with a version, and a GraphDef with its first node."""
    found = _FROZEN_GRAPH.match(head)
    return bool(found and (found[1] or not head.lstrip().startswith((b"{", b"["))))


def check_holds_weights(name: str, head: bytes) -> None:
    """Refuse, from its first bytes, a file that cannot be weights."""
    if not head:
        raise InputError(f"{name} is empty.")
    if head.startswith((b"PK", *_PICKLE_STARTS)) or is_safetensors(head):
        return
    if is_frozen_graph(head):
        raise InputError(f"{name} is {_NOT_WEIGHTS} a TensorFlow graph, which goes in model.")
    text = decode_text(head, "replace").lstrip()
    kinds = [what for pattern, what in _OTHER_BINARY.items() if re.match(pattern, head)]
    kinds += [what for pattern, what in _OTHER_TEXT.items() if re.match(pattern, text)]
    if kinds:
        raise InputError(f"{name} is {kinds[0]}.")
    raise InputError(f"{name} is not in a known weights format. {_FORMATS}")


@contextmanager
def open_weights(path: Path) -> Iterator[tuple[Any, TensorReader]]:
    """Yield a file's top-level object and the reader for its tensors."""
    head = file_head(path)
    check_holds_weights(path.name, head)
    limit = expansion_limit(path.stat().st_size)
    try:
        if is_safetensors(head):
            yield _safetensors(read_bytes(path)), TensorReader(limit)
        elif head.startswith(b"PK"):
            with open_archive(path) as archive:
                yield _zip_contents(archive, path.name, limit)
        else:
            root, storages = _pickle_stream(io.BytesIO(read_bytes(path)))
            yield root, TensorReader(limit, storages.__getitem__)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path.name} is truncated or damaged: {str(error)[:200]}.") from error


def _zip_contents(archive: zipfile.ZipFile, name: str, limit: int) -> tuple[Any, TensorReader]:
    entries = archive.namelist()
    if any(entry.endswith("/constants.pkl") for entry in entries):
        raise InputError(f"{name} is a TorchScript archive. Use the checkpoint it was exported from.")
    if any(entry.rpartition("/")[2] in ("saved_model.pb", "saved_model.pbtxt") for entry in entries):
        raise InputError(f"{name} holds {SAVED_MODEL}.")
    if "model.weights.h5" in entries:
        raise InputError(f"{name} is a Keras model. {FREEZE_IT}.")
    if pickled := next((entry for entry in entries if entry.endswith("/data.pkl")), None):
        folder = pickled.removesuffix("data.pkl")
        if f"{folder}byteorder" in entries and read_entry(archive, f"{folder}byteorder") != b"little":
            raise InputError(f"{name} was saved on a big-endian machine. Save it again as safetensors.")
        root = load_inert(io.BytesIO(read_entry(archive, pickled)))
        return root, TensorReader(limit, lambda key: read_entry(archive, f"{folder}data/{key}"))
    if entries and all(entry.endswith(".npy") for entry in entries):
        arrays = {entry.removesuffix(".npy"): _npy(read_entry(archive, entry), entry) for entry in entries}
        return arrays, TensorReader(limit)
    raise InputError(
        f"{name} is a zip archive of other files ({', '.join(entries[:3])}). Unpack it first. {_FORMATS}"
    )


def _npy(content: bytes, name: str) -> Array:
    # numpy's own loader allocates whatever the header claims before it reads.
    stream, npy = io.BytesIO(content), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read_header(stream)
    except Exception as error:  # the header is Python text, and its parser raises many kinds
        raise ValueError(f"{name} has an unreadable header") from error
    if dtype.kind not in "fiub":
        raise InputError(
            f"{name} holds {dtype}, not numbers. Save one array for each key: numpy.savez(path, **arrays)."
        )
    values = np.frombuffer(content, dtype, offset=stream.tell())
    if values.size != math.prod(shape):
        raise InputError(f"{name} claims shape {list(shape)}, but holds {values.size} values.")
    return values.reshape(shape, order="F" if fortran else "C")


def _safetensors(content: bytes) -> dict[str, Array]:
    arrays = {}
    for key, tensor in safetensors.deserialize(content):  # type: ignore[no-untyped-call]
        if tensor["dtype"] not in _SAFETENSORS_DTYPES:
            raise InputError(
                f"{key} is stored as {tensor['dtype']}. Save it as float32, float16 or bfloat16."
            )
        values = from_bytes(tensor["data"], _SAFETENSORS_DTYPES[tensor["dtype"]])
        arrays[key] = values.reshape(tensor["shape"])
    return arrays


def _pickle_stream(stream: io.BytesIO) -> tuple[Any, dict[str, bytes]]:
    """A plain pickle, or torch's format before 1.6: five pickles, then each storage after its length."""
    root = load_inert(stream)
    if not isinstance(root, int) or root != _LEGACY_TORCH_MAGIC:
        return root, {}
    _version, _platform = load_inert(stream), load_inert(stream)
    references: list[Any] = []
    root = load_inert(stream, references)
    dtypes = {
        name: storage_dtype(kind)
        for tag, kind, name, *_ in references
        if tag == "storage" and isinstance(name, str)
    }
    storages = {}
    for name in load_inert(stream):
        dtype = dtypes[name if isinstance(name, str) else ""]
        count = int.from_bytes(stream.read(8), "little")
        storages[name] = stream.read(count * (2 if dtype == BFLOAT16 else np.dtype(dtype).itemsize))
    return root, storages
