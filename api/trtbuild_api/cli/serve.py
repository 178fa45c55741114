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
    from trtbuild_api.http.processes.follower import Follower
    from trtbuild_api.http.processes.link import FIRST
    from trtbuild_api.http.processes.supervisor import fork_processes
    from trtbuild_api.http.server import Server, bind
    from trtbuild_api.service.observe import configure_logging
    from trtbuild_api.service.settings import Settings

    settings = Settings.read(
        host=host, port=port, grpc_port=grpc_port, data_dir=data_dir, device=device, processes=processes
    )
    listeners = [bind(settings, port) for port in (settings.port, settings.grpc_port) if port is not None]
    address = f"[{settings.host}]" if ":" in settings.host else settings.host
    ports = [listener.getsockname()[1] for listener in listeners]
    urls = " and ".join(
        f"{kind}://{address}:{port}" for kind, port in zip(("http", "grpc"), ports, strict=False)
    )
    configure_logging()
    peers, listeners = fork_processes(settings, listeners) if settings.processes > 1 else (None, listeners)
    if peers and peers.number != FIRST:
        server = Server(Follower(settings, peers), lambda: None, *listeners[1:])
    else:
        application = Application(settings, bundles or (), peers)
        log, device = logging.getLogger("trtbuild_api"), describe_device(application.inference.device)
        server = Server(application, lambda: log.info("Serving on %s with %s", urls, device), *listeners[1:])
    server.run(listeners[:1])
    raise typer.Exit(server.exit_status)
