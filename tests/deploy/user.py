"""What a user does with a deployment, through its published ports."""

from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.support import shapes
from tests.support.detections import assert_finds, json_rows
from tests.support.server import wait_for

IMAGE, BOXES, LABELS = shapes.scene(0)
NO_PROXY = [("grpc.enable_http_proxy", 0)]


@contextmanager
def connected(port):
    """A client, once the server is ready."""

    def is_ready():
        with suppress(httpx.TransportError):
            return http.get("/readyz").is_success

    fresh = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}", timeout=300, limits=fresh, trust_env=False
    ) as http:
        wait_for(is_ready, every=0.2)
        yield http


def build(http, **options):
    upload = {"model": (shapes.WEIGHTS.name, shapes.WEIGHTS.read_bytes())}
    fields = shapes.OPTIONS | {"name": "shapes"} | options
    built = http.post("/v1/builds", params={"wait": True}, files=upload, data=fields).json()
    assert built["status"] == "succeeded", built
    return built


def detect(http):
    answer = http.post("/v1/engines/shapes/predict", content=shapes.encode(IMAGE)).raise_for_status().json()
    assert_finds(json_rows(answer["results"][0]), BOXES, LABELS)
    return answer


def infer_over_grpc(port, headers=None):
    """The id of the engine that answered."""
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{port}", channel_args=NO_PROXY) as client:
        (wanted,) = client.get_model_metadata("shapes", headers=headers).inputs
        pixels = np.zeros((1, *wanted.shape[1:]), triton_to_np_dtype(wanted.datatype))
        tensor = tritonclient.grpc.InferInput(wanted.name, pixels.shape, wanted.datatype)
        answer = client.infer("shapes", [tensor.set_data_from_numpy(pixels)], headers=headers)
        with pytest.raises(InferenceServerException, match="NOT_FOUND"):  # an error has headers and no body
            client.infer("missing", [tensor], headers=headers)
    assert answer.as_numpy("num_dets").tolist() == [[0]]
    return answer.get_response().model_version
