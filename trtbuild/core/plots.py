"""Saving a matplotlib figure, in the format that its file's name asks for."""

import io
import warnings
from pathlib import Path
from typing import Any

from trtbuild.core.errors import InputError
from trtbuild.core.files import write_file

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(f"The plot must be a file that ends in {', '.join(_SUFFIXES)}, not {path}.")


def save_figure(figure: Any, path: Path) -> None:
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # glyphs that the font lacks
        figure.savefig(content, format=path.suffix[1:].lower())
    write_file(path, content.getvalue())
