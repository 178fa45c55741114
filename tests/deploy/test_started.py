"""Every service of both Compose files, started as a process. `make test-image` starts real containers."""

from pathlib import Path

import psutil
import pytest

from tests.deploy import user
from tests.deploy.processes import Processes
from tests.deploy.proxy import proxying
from tests.support.server import wait_for
from tests.support.services import program

REPLICAS = {"api": "127.0.0.2", "gpu-api": "127.0.0.3"}


def listening(process):
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    sockets = (each for member in family for each in member.net_connections("tcp") if each.status == "LISTEN")
    return {(each.laddr.ip.removeprefix("::ffff:"), each.laddr.port) for each in sockets}


def test_the_cpu_service_builds_and_the_gpu_service_serves_it_from_their_volume(simulated, tmp_path):
    with Processes("compose.yaml", tmp_path) as compose:
        assert set(compose.services) == {"cpu", "trtbuild"}
        port, grpc_port = compose.ports[8000], compose.ports[8001]
        for name, device in (("cpu", "cpu"), ("trtbuild", "cuda:0")):
            assert not compose.is_healthy(name)
            with compose.running(name) as process:
                compose.wait_until_healthy(name, process)
                assert listening(process) == {("127.0.0.1", port), ("127.0.0.1", grpc_port)}
                with user.connected(port) as http:
                    if name == "cpu":
                        (engine_id,) = user.build(http, verify=False, max_batch=1)["engine_ids"]
                    answer = user.detect(http)
                assert (answer["engine_id"], answer["device"]) == (engine_id, device)
                assert user.infer_over_grpc(grpc_port) == engine_id
                process.terminate()
                process.wait(int(compose.services[name]["stop_grace_period"].removesuffix("s")))


def start_stores(compose, postgres):
    """PostgreSQL's image has a script of its own, so the tests' server stands in, with the same user and password."""
    import psycopg

    program("weed")
    settings = compose.services["postgres"]["environment"]
    login = {"user": settings["POSTGRES_USER"], "password": settings["POSTGRES_PASSWORD"]}
    with psycopg.connect(postgres.url("postgres"), autocommit=True, **login) as connection:
        connection.execute(f"CREATE DATABASE {login['user']}")
    others = ("master.port", "master.port.grpc", "volume.port", "volume.port.grpc")
    others += ("filer.port", "filer.port.grpc", "s3.port.grpc")
    flags = [f"-{flag}={compose.free_port()}" for flag in others]
    flags += [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
    stores = {
        "postgres": postgres.process,
        "valkey": compose.enter_context(compose.running("valkey", "--bind", "0.0.0.0", "--port", "6379")),
        "s3": compose.enter_context(compose.running("s3", "-s3.port=8333", *flags)),
    }
    for name, process in stores.items():
        compose.wait_until_healthy(name, process)
    return set(stores)


@pytest.mark.cluster
def test_the_cluster_builds_on_each_worker_and_serves_through_the_proxy(simulated, postgres, tmp_path):
    simulated.change(tensorrt=True)
    with Processes("compose.cluster.yaml", tmp_path, postgres.port) as compose:
        stores = start_stores(compose, postgres)
        ours = REPLICAS | {"worker": "127.0.0.4", "gpu-worker": "127.0.0.5"}
        assert set(compose.services) == {"proxy", *stores, *ours}
        processes = {}
        for name, address in ours.items():
            assert set(compose.services[name]["depends_on"]) == stores
            assert not compose.is_healthy(name, address)
            processes[name] = compose.enter_context(compose.running(name, address=address))
        for name, address in ours.items():
            compose.wait_until_healthy(name, processes[name], address)

        (mount,) = compose.services["proxy"]["volumes"]
        targets = [published["target"] for published in compose.services["proxy"]["ports"]]
        ports = {target: (compose.free_port(), compose.ports[target]) for target in targets}
        dns = compose.enter_context(proxying(Path(mount["source"]), tmp_path, ports, [REPLICAS["api"]]))
        with user.connected(ports[8000][0]) as http:
            wait_for(lambda: len(http.get("/v1/workers").json()["items"]) == 2, every=0.2)
            for flavor, replica, device in (("rtx", "api", "cpu"), ("tensorrt", "gpu-api", "cuda:0")):
                (engine_id,) = user.build(http, flavor=flavor, target="sm89", verify=False)["engine_ids"]
                dns.addresses, wanted = [REPLICAS[replica]], {"engine_id": engine_id, "device": device}
                wait_for(lambda wanted=wanted: user.detect(http).items() >= wanted.items(), every=0.2)
                assert user.infer_over_grpc(ports[8001][0]) == engine_id
