"""`trtbuild serve`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from trtbuild_api.output import describe_device


def serve(
    bundles: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[BUNDLE]...",
            help="Serve only these, under their folders' names, with no store and no builds.",
        ),
    ] = None,
    host: Annotated[str | None, typer.Option(help="Address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="0 picks a free port.", show_default="8000")] = None,
    grpc_port: Annotated[int | None, typer.Option(help="Also serve KServe's gRPC, on this port.")] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(help="The store. Named bundles need none.", show_default="~/.local/share/trtbuild"),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="auto, cuda, cuda:N or cpu.", show_default="auto")
    ] = None,
    processes: Annotated[
        int | None, typer.Option(help="Run inference in this many processes.", show_default="1")
    ] = None,
) -> None:
    """Run the HTTP service.

    Settings also come from TRTBUILD_* variables.
    """
    from trtbuild_api.http.app import Application
    from trtbuild_api.http.server import Server, bind
    from trtbuild_api.service.observe import configure_logging
    from trtbuild_api.service.settings import Settings

    settings = Settings.read(
        host=host, port=port, grpc_port=grpc_port, data_dir=data_dir, device=device, processes=processes
    )
    listener = bind(settings, settings.port)
    listener.listen()
    settings.port = listener.getsockname()[1]
    grpc_listener = None
    if settings.grpc_port is not None:
        grpc_listener = bind(settings, settings.grpc_port)
        grpc_listener.listen()
        settings.grpc_port = grpc_listener.getsockname()[1]
    configure_logging()
    application = Application(settings, bundles or ())
    address = f"[{settings.host}]" if ":" in settings.host else settings.host
    url, device = f"http://{address}:{settings.port}", describe_device(application.inference.device)
    if grpc_listener:
        url += f" and grpc://{address}:{settings.grpc_port}"
    server = Server(
        application,
        lambda: logging.getLogger("trtbuild_api").info("Serving on %s with %s", url, device),
        grpc_listener,
    )
    server.run([listener])
    raise typer.Exit(server.exit_status)
