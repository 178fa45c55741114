"""The Compose and Kubernetes files, against their own tools and against the product."""

import json
import os
import re
from unittest import mock

import kubernetes_validate
import pytest
import yaml
from typer.main import get_command

from tests.deploy.tools import PASSWORDS, ROOT, compose_config, services_of
from trtbuild_api.cli import app
from trtbuild_api.service.settings import Settings

KUBERNETES = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
PODS = [item["spec"]["template"] for item in KUBERNETES if item["kind"] == "Deployment"]


def assert_accepted(command, *arguments):
    get_command(app).commands[command].make_context(command, list(arguments))


@pytest.mark.parametrize(
    ("file", "names"), [("compose.yaml", ["trtbuild", "cpu"]), ("compose.cluster.yaml", ["proxy"])]
)
def test_http_and_grpc_are_published_on_loopback_and_nothing_else_is(file, names):
    done = compose_config(file, PASSWORDS | {"TRTBUILD_PORT": "9000", "TRTBUILD_GRPC_PORT": "9001"})
    services = json.loads(done.stdout)["services"]
    published = {
        name: [(port["host_ip"], port["published"], port["target"]) for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }
    assert published == {name: [("127.0.0.1", "9000", 8000), ("127.0.0.1", "9001", 8001)] for name in names}
    inside = {service.get("environment", {}).get("TRTBUILD_GRPC_PORT") for service in services.values()}
    assert inside - {None} == {"8001"}


@pytest.mark.parametrize("file", ["compose.yaml", "compose.cluster.yaml"])
def test_compose_restarts_a_container_that_exits(file):
    """The server exits after a fatal CUDA error. A Kubernetes Deployment restarts its containers unasked."""
    services = yaml.safe_load((ROOT / file).read_text())["services"]
    assert {service.get("restart") for service in services.values()} == {"unless-stopped"}


@pytest.mark.parametrize("name", PASSWORDS)
def test_no_password_has_a_default(name):
    done = compose_config("compose.cluster.yaml", PASSWORDS | {name: ""})
    assert done.returncode != 0
    assert f"required variable {name}" in done.stderr


def test_the_proxy_reaches_only_replicas():
    services = services_of("compose.cluster.yaml")
    assert {name for name, s in services.items() if "default" in s["networks"]} == {"proxy", "api", "gpu-api"}
    mounts = [v["source"] for s in services.values() for v in s.get("volumes", []) if v["type"] == "bind"]
    assert mounts == [str(ROOT / "deploy/Caddyfile")]
    assert all(re.search(r":\d+\.\d+", s["image"]) for s in services.values() if "image" in s)


@pytest.mark.parametrize("name", ["api", "gpu-api", "worker", "gpu-worker"])
def test_each_container_has_a_valid_command_and_settings(name):
    service = services_of("compose.cluster.yaml")[name]
    assert_accepted(*(service["command"] or ["serve"]))
    if "worker" in name:
        assert "worker-alive" in service["healthcheck"]["test"][1]
    with mock.patch.dict(os.environ, service["environment"] | {"TRTBUILD_HOST": "0.0.0.0"}, clear=True):
        settings = Settings() if "worker" in name else Settings.read()
    assert {"database_url", "storage_url", "broker_url"} <= settings.model_fields_set


@pytest.mark.parametrize(
    "file",
    ["Dockerfile", "compose.yaml", "compose.cluster.yaml", "deploy/kubernetes.yaml", "docs/deployment.md"],
)
def test_every_variable_exists(file):
    not_the_services = {"CACHE_DIR", "CUDA", "FLAVOR"}  # the library's, and compose.yaml's own
    known = {name.upper() for name in Settings.model_fields} | not_the_services
    assert set(re.findall(r"TRTBUILD_([A-Z_]+)", (ROOT / file).read_text())) <= known


@pytest.mark.parametrize("resource", KUBERNETES, ids=lambda resource: resource["metadata"]["name"])
def test_kubernetes_schemas_accept_the_example(resource):
    assert kubernetes_validate.validate(resource, "1.34", strict=True) == "1.34"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"typo": 1}}, "1.34", strict=True)


@pytest.mark.parametrize("pod", PODS, ids=lambda pod: pod["metadata"]["labels"]["app"])
def test_each_pod_has_a_valid_command_and_a_node_that_suits_it(pod):
    (container,), nodes = pod["spec"]["containers"], pod["spec"]["nodeSelector"]
    assert_accepted(*container["args"])
    assert pod["spec"]["enableServiceLinks"] is False
    has_gpu = "nvidia.com/gpu" in container["resources"].get("limits", {})
    assert has_gpu == ("nvidia.com/gpu.compute.major" in nodes) == container["image"].endswith(":tensorrt")
    if "--target" in container["args"]:
        target = f"sm{nodes['nvidia.com/gpu.compute.major']}{nodes['nvidia.com/gpu.compute.minor']}"
        assert container["args"][-1] == target
