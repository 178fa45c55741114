"""Saving a matplotlib figure, in the format that its file's name asks for."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

from trtbuild.core.errors import InputError
from trtbuild.core.files import MARK, is_marked, write_file

_PLOT = f"{MARK}: a plot"
_IN_JPEG, _IN_OTHERS = {"pil_kwargs": {"comment": _PLOT}}, {"metadata": {"Creator": _PLOT}}
_SUFFIXES = {".png": _IN_OTHERS, ".svg": _IN_OTHERS, ".pdf": _IN_OTHERS, ".jpg": _IN_JPEG, ".jpeg": _IN_JPEG}


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(f"The plot must be a file that ends in {', '.join(_SUFFIXES)}, not {path}.")
    if os.path.lexists(path) and not is_marked(path, _PLOT):
        raise InputError(f"{path} exists, and is not an earlier plot. Give another name.")


def save_figure(figure: Any, path: Path) -> None:
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # glyphs that the font lacks
        figure.savefig(content, format=path.suffix[1:].lower(), **_SUFFIXES[path.suffix.lower()])
    write_file(path, content.getvalue())
