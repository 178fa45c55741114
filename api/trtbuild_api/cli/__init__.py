"""The `trtbuild` command. Progress goes to stderr and results to stdout.

Each command imports what it needs when it runs: importing torch takes longer than a build.
"""

import sys
from typing import Annotated

import typer

from trtbuild import TrtbuildError, __version__
from trtbuild_api.cli.bench import bench
from trtbuild_api.cli.build import build
from trtbuild_api.cli.cluster import migrate, worker
from trtbuild_api.cli.doctor import doctor
from trtbuild_api.cli.evaluate import evaluate
from trtbuild_api.cli.export_triton import export_triton
from trtbuild_api.cli.inspect import inspect
from trtbuild_api.cli.output import plain
from trtbuild_api.cli.predict import predict
from trtbuild_api.cli.progress import show_warnings
from trtbuild_api.cli.serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (build, predict, serve, worker, migrate, inspect, bench, doctor):
    app.command()(command)
app.command("eval")(evaluate)
app.command("export-triton")(export_triton)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trtbuild {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn trained weights into a checked TensorRT engine, and serve it."""


def main() -> None:
    show_warnings()
    try:
        app(prog_name="trtbuild")
    except (TrtbuildError, OSError) as error:
        sys.exit(f"error: {plain(str(error))}")
