"""`make demo`: start the service, build an engine over HTTP, and predict over HTTP."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

from examples.shapes.drawing import NAMES, draw_scene
from trtbuild.core.images.draw import encode_jpeg

SHAPES = Path(__file__).parent / "shapes/shapes.safetensors"


@contextmanager
def service() -> Iterator[httpx.Client]:
    """A throwaway server on a free loopback port."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = [
            sys.executable,
            "-m",
            "trtbuild_api",
            "serve",
            "--host",
            "127.0.0.1",
            "--port",
            "0",
            "--data-dir",
            folder,
        ]
        with subprocess.Popen(command, stdout=output, stderr=output) as server:
            try:
                while not (url := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                    if server.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                print(f"Started the service on {url[0]}")
                with httpx.Client(base_url=url[0], timeout=None, trust_env=False) as client:
                    yield client
            finally:
                server.terminate()


def post(
    client: httpx.Client, route: str, files: dict[str, tuple[str, bytes]], form: dict[str, str] | None = None
) -> httpx.Response:
    print(f"POST {route}", flush=True)
    response = client.post(route, files=files, data=form)
    if response.is_error:
        sys.exit(f"error: {response.json()['detail']}")
    return response


def upload(path: Path) -> tuple[str, bytes]:
    try:
        return path.name, path.expanduser().read_bytes()
    except OSError as error:
        sys.exit(f"error: Cannot read {path}: {error.strerror}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--image", type=Path)
    parser.add_argument("--output", type=Path, default=Path("demo-output/detections.jpg"))
    arguments = parser.parse_args()
    weights = upload(arguments.weights or SHAPES)
    # A bare state dict records neither its size nor its class names.
    options = {} if arguments.weights else {"size": "160", "names": ",".join(NAMES)}
    scene = ("shapes.jpg", encode_jpeg(draw_scene(np.random.default_rng(3), 480, 640)[0]))
    image = upload(arguments.image) if arguments.image else scene

    with service() as client:
        build = post(
            client,
            "/v1/builds?wait=true",
            {"model": weights, "calibration": image},
            {"name": "demo", **options},
        ).json()
        if build["status"] != "succeeded":
            sys.exit(f"error: {build['error']}")
        manifest = client.get("/v1/engines/demo").json()["manifest"]
        print(
            f"  built with {manifest['flavor']} {manifest['tensorrt_version']} for {', '.join(manifest['targets'])}"
        )
        print(
            f"  verification {manifest['verification']['status']}",
            *manifest["verification"]["notes"],
            sep="\n  ",
        )

        answer = post(client, "/v1/engines/demo/predict", {"image": image}).json()
        print(f"  ran on {answer['device']}{' (the reference executor)' * (answer['device'] == 'cpu')}")
        for found in answer["results"][0]["detections"]:
            print(f"  {found['name']!r:<16} {found['score']:.2f}  {[round(side) for side in found['box']]}")

        drawn = post(client, "/v1/engines/demo/predict?render=true", {"image": image}).content
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_bytes(drawn)
    print(f"Saved {arguments.output}")


if __name__ == "__main__":
    main()
