"""Which builder a request goes to, and which engine a replica takes."""

import asyncio
from types import SimpleNamespace

import pytest

import trtbuild
from tests.support.server import Server, assert_problem
from trtbuild_api.service.inference.resolver import Resolver, best_for
from trtbuild_api.service.jobs.capabilities import choose_capability
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.schemas import Capability

CAPABILITIES = [
    Capability(flavor=flavor, version=version, target=target)
    for flavor, version, target in map(
        str.split,
        [
            "rtx 1.7 portable",
            "rtx 1.7 sm89",
            "tensorrt 10.9 sm89",
            "tensorrt 10.13 sm89",
            "tensorrt 11.1 sm90",
        ],
    )
]


@pytest.mark.parametrize(
    "options, own, queue",
    [
        ({}, None, "rtx-1.7-portable"),
        ({}, "sm86", "rtx-1.7-portable"),
        ({}, "sm90", "tensorrt-11.1-sm90"),
        ({"target": "sm89"}, None, "tensorrt-10.13-sm89"),
        ({"target": "current", "flavor": "rtx"}, "sm89", "rtx-1.7-sm89"),
    ],
)
def test_a_request_goes_to_the_best_capability(options, own, queue):
    assert choose_capability(trtbuild.BuildOptions(**options), CAPABILITIES, own).queue == queue


@pytest.mark.parametrize(
    "options, message",
    [
        (
            {"target": "sm75"},
            "No live worker can build flavor=auto, target=sm75. Their capabilities: rtx portable",
        ),
        ({"target": "sm90", "flavor": "rtx"}, "No live worker can build flavor=rtx"),
        ({"nms": "efficient"}, "nms=efficient"),
        ({"target": "current"}, "this replica has none"),
    ],
)
def test_what_nobody_can_build_is_refused(options, message):
    with pytest.raises(trtbuild.InputError, match=message):
        choose_capability(trtbuild.BuildOptions(**options), CAPABILITIES, None)


def test_a_replica_takes_the_plan_that_loads_on_its_gpu(bundle):
    def engine(**changes):
        return SimpleNamespace(manifest=bundle.manifest.model_copy(update=changes))

    other, portable, exact = engine(targets=("sm75",)), engine(), engine(targets=("sm89",))
    outdated = engine(targets=("sm89",), tensorrt_version="0.1")
    gpus = [SimpleNamespace(target="sm89", name="L4")]
    assert best_for(gpus, [other, outdated, portable, exact]) is exact
    assert best_for(gpus, [other, outdated, portable]) is portable
    assert best_for(gpus, [other, outdated]) is outdated
    assert best_for([], [portable, exact]) is portable


def test_one_server_builds_several_targets(tmp_path):
    with Server(tmp_path) as server:
        (worker,) = server.http.get("/v1/workers").json()["items"]
        assert {"portable", "sm75", "sm89"} <= {x["target"] for x in worker["offers"]}
        build = server.build(target=["sm75, sm89", "sm75"], name="both")
        assert (build["options"]["target"], len(build["engine_ids"])) == ("sm75,sm89", 2)
        for target in ("sm75", "sm89"):
            engine = server.http.get("/v1/engines/both", params={"target": target}).json()
            assert engine["manifest"]["targets"] == [target]
            assert f"[{target}] " in server.http.get(f"/v1/builds/{build['id']}/log").text
        assert server.build(target="sm89")["cached"]
        assert_problem(server.submit(target="sm89,sm90"), 422, "cannot build for sm90")
    with pytest.raises(trtbuild.InputError, match="a bundle has one target"):
        trtbuild.build({}, target="sm75,sm89")


def test_an_outage_does_not_roll_a_name_back():
    async def engines_of(ref):
        if not names:
            raise UnavailableError("down")
        return [SimpleNamespace(id=names.get(ref, ref), manifest=SimpleNamespace(targets=()))]

    async def main():
        resolver = Resolver(catalog, [], lambda _: True, print)
        assert (await resolver.resolve("live")).id == "old"
        names["live"], catalog.revision = "new", 1
        await resolver.refresh()
        names.clear()
        catalog.revision = 2
        return (await resolver.resolve("live")).id

    names = {"live": "old"}
    catalog = SimpleNamespace(revision=0, engines_of=engines_of)
    assert asyncio.run(main()) == "new"
