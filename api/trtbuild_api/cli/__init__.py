"""The `trtbuild` command. Progress goes to stderr and results to stdout.

Only the command that runs is imported, and it imports only what it needs: torch takes longer than a build.
"""

import gc
import importlib
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from trtbuild import TrtbuildError, __version__
from trtbuild.core.install import is_full_install, require_full_install
from trtbuild_api.cli.progress import show_warnings
from trtbuild_api.cli.usage import Command
from trtbuild_api.output import plain

_COMMANDS = {
    "build": "build.build",
    "tune": "tune.tune",
    "predict": "predict.predict",
    "serve": "serve.serve",
    "worker": "cluster.worker",
    "migrate": "cluster.migrate",
    "recover": "cluster.recover",
    "upgrade": "maintenance.upgrade",
    "prune": "maintenance.prune",
    "inspect": "inspect.inspect",
    "bench": "bench.bench",
    "doctor": "doctor.doctor",
    "eval": "evaluate.evaluate",
    "export-triton": "exports.export_triton",
    "export-ultralytics": "exports.export_ultralytics",
    "export-deepstream": "exports.export_deepstream",
}
_IN_RUNTIME = ("predict", "serve", "upgrade", "prune", "bench")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trtbuild {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn trained weights into a checked TensorRT engine, and serve it."""


def _app(commands: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in commands:
        module, function = _COMMANDS[name].split(".")
        app.command(name, cls=Command)(getattr(importlib.import_module(f"{__name__}.{module}"), function))
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _app(_COMMANDS)


def main() -> None:
    show_warnings()
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    usable = _COMMANDS.keys() if is_full_install() else _IN_RUNTIME
    try:
        if (asked := _COMMANDS.keys() & sys.argv[1:2]).difference(usable):
            require_full_install(f"`trtbuild {sys.argv[1]}`")
        _app(asked or usable)(prog_name="trtbuild")
    except (TrtbuildError, OSError) as error:
        sys.exit(f"error: {plain(str(error))}")
    finally:
        gc.freeze()  # or the interpreter searches every object for cycles as it exits
