"""Comparisons and the gate with real scores: on a server of two processes, and on two replicas with a worker."""

import asyncio
import io
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest

import trtbuild
import trtbuild_client as tc
from tests.api.test_faults import small_disk  # noqa: F401
from tests.cluster.farm import Farm
from tests.frontends.onnx.models import model
from tests.store.test_store import built
from tests.support import greys
from tests.support.manual import examples
from tests.support.server import COMMAND, Server, assert_problem
from trtbuild_api.service.jobs.placement import place
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.bundles import zipped

# ruff: noqa: F811
MODELS = {
    "old": (greys.detector(0.82), {}),
    "blind": (greys.detector(1, blind_to=["person"]), {}),
    "unsure": (greys.detector(1, unsure_of=["person"]), {}),
    "better": (greys.detector(0.92), {}),
    "best": (greys.detector(1), {}),
    "timid": (greys.detector(0.82), {"conf": 0.9}),
}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    path, bundles = tmp_path_factory.mktemp("models") / "a.onnx", {}
    for name, (content, options) in MODELS.items():
        path.write_bytes(content)
        bundles[name] = trtbuild.build(path, **greys.OPTIONS | options)
    return bundles


def stock(settings, bundles):
    """Each bundle, under its name."""
    with closing(Store(settings)) as store:
        return {name: built(store, {"sm89": bundle}, name, name=name).id for name, bundle in bundles.items()}


@pytest.fixture(scope="module", params=["processes", pytest.param("replicas", marks=pytest.mark.cluster)])
def site(request, bundles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    with ExitStack() as stack:
        if request.param == "processes":
            ids = stock(Settings(data_dir=folder / "data"), bundles)
            servers = [stack.enter_context(Server(folder, processes=2))] * 2
        else:
            services = map(request.getfixturevalue, ("postgres", "valkey", "s3"))
            farm = stack.enter_context(Farm(folder, *services, lease_seconds=600))
            ids = stock(Settings(data_dir=folder / "data", **farm.settings), bundles)
            farm.worker("sm89", "portable")
            servers = [farm.replica(), farm.replica()]
            farm.wait_for_workers(servers[0])
        yield SimpleNamespace(server=servers[0], servers=servers, ids=ids)


once = pytest.mark.parametrize("site", ["processes"], indirect=True)


def put(server, name, query="", **body):
    return server.http.put(f"/v1/names/{name}{query}", json=body)


def evaluate(server, ref, dataset, **fields):
    path = f"/v1/engines/{ref}/evaluations?wait=true"
    return server.http.post(path, files={"dataset": ("val.zip", dataset)}, data=fields)


def test_the_manuals_retrain_stops_at_a_model_that_lost_a_class(site, bundles, tmp_path, monkeypatch):
    put(site.server, "live", build_id=site.ids["old"]).raise_for_status()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRTBUILD_URL", site.server.url)
    monkeypatch.setenv("no_proxy", "*")
    zipfile.ZipFile(io.BytesIO(greys.dataset())).extractall("val")
    (tmp_path / "best.pt").write_bytes(zipped(bundles["blind"].files()))  # a bundle knows its options
    (script,) = examples("lifecycle.md", "The weekly retrain")
    with pytest.raises(tc.ConflictError, match=r"person fell from 0\.7000 to 0\.0000"):
        exec(script, scope := {})
    assert len(script.splitlines()) <= 10
    comparison = scope["score"].comparison
    assert (comparison.baseline, comparison.change) == pytest.approx((0.7, 0.2))
    assert [x.name for x in comparison.classes] == list(greys.NAMES)
    assert [x.change for x in comparison.classes] == pytest.approx([-0.7] + [0.3] * 9)
    again = site.server.submit(("best.pt", (tmp_path / "best.pt").read_bytes()), name="live")
    assert_problem(again, 409, "person fell")
    assert site.server.http.get("/v1/names/live").json()["build_id"] == site.ids["old"]
    put(site.servers[1], "live", "?force=true", build_id=scope["new"].id).raise_for_status()
    last = site.server.http.get("/v1/names/live").json()["history"][0]
    assert (last["forced"], "person fell" in last["failures"][0]) == (True, True)


def test_of_two_moves_at_once_one_is_judged_against_the_other(site):
    async def compare():
        async with tc.AsyncClient(site.server.url, trust_env=False) as client:
            await client.move("shop", site.ids["old"], gate=tc.Gate(), expected_build_id="none")
            jobs = (client.evaluate(ref, greys.dataset(), against="shop") for ref in ("better", "best"))
            return await asyncio.gather(*jobs)

    def move(server, name):
        return put(server, "shop", build_id=site.ids[name])

    assert [x.score.value for x in asyncio.run(compare())] == pytest.approx([0.9, 1])
    with ThreadPoolExecutor(2) as people:
        for _ in range(10):
            moved, held = sorted(
                people.map(move, site.servers, ("better", "best")), key=lambda x: x.status_code
            )
            assert (moved.status_code, moved.json()["forced"]) == (200, False)
            assert_problem(held, 409, "No evaluation compares", moved.json()["engine_ids"][0])
            assert_problem(site.server.http.post("/v1/names/shop/rollback"), 409, "all classes fell")
            site.server.http.post("/v1/names/shop/rollback?force=true").raise_for_status()


@once
def test_a_protected_name_refuses_another_conf(site):
    put(site.server, "kept", build_id=site.ids["old"], protected=True).raise_for_status()
    assert_problem(put(site.server, "kept", build_id=site.ids["timid"]), 409, "conf changes from 0.25 to 0.9")
    assert put(site.server, "kept", build_id=site.ids["best"]).json()["changes"] == []


@pytest.fixture(scope="module")
def untidy(site, full):
    """A comparison on data that lacks the last class and has unreadable images, and how many of those."""
    count = 5000 if full else 200
    return evaluate(site.server, "unsure", greys.dataset(range(9), count), against="old").json(), count


@once
def test_unreadable_images_are_a_count_and_a_few_examples(site, untidy):
    done, count = untidy
    score = done["score"]
    assert (score["images"], score["skipped_count"], len(score["skipped"])) == (9, count, 5)
    assert len(site.server.http.get("/v1/engines?name=unsure").content) < 12_000
    assert site.server.http.get(f"/v1/evaluations/{done['id']}/log").text.count("/bad-") == count


@once
def test_a_class_that_is_found_only_under_conf_is_lost(site, untidy):
    score = untidy[0]["score"]
    assert [x["change"] for x in score["comparison"]["classes"]] == pytest.approx([0.3] * 9)
    assert "The data has no labels of 'thing 9', so a loss there would not show." in score["notes"]
    put(site.server, "sure", build_id=site.ids["old"], gate={}).raise_for_status()
    refused = put(site.server, "sure", build_id=site.ids["unsure"])
    assert_problem(refused, 409, "above each model's conf, mAP50-95 of person fell from 0.7000 to 0.0000")


@once
def test_an_upgrade_needs_no_comparison(site):
    put(site.server, "upgraded", build_id=site.ids["old"], gate={}, protected=True).raise_for_status()
    build = site.server.http.post("/v1/names/upgraded/upgrade?wait=true").json()
    assert (build["status"], build["cached"], build["move"]["forced"]) == ("succeeded", False, False)
    assert site.server.http.post("/v1/names/upgraded/rollback").json()["build_id"] == site.ids["old"]


@once
def test_a_wrong_baseline_or_gate_is_refused_at_once(site):
    assert_problem(evaluate(site.server, "old", greys.dataset(), against="absent"), 404, "absent")
    for gate in (True, 0, {"max_drop": 5}, {"max_loss": 0.1}):
        assert_problem(put(site.server, "old", gate=gate), 422, "gate")


def test_two_engines_are_scored_on_a_gpu_only_if_it_loads_both():
    def engine(*targets):
        return SimpleNamespace(manifest=SimpleNamespace(flavor="rtx", tensorrt_version="1", targets=targets))

    old, portable, new = engine("sm80"), engine("sm80", "sm89"), engine("sm89")
    queues = ["evaluate-cpu", "evaluate-rtx-1-sm80", "evaluate-rtx-1-sm89"]
    assert place([new], [old, portable], "auto", queues) == (new, portable, queues[2], "sm89")
    assert place([new], [old], "auto", queues) == (new, old, queues[0], "cpu")
    with pytest.raises(trtbuild.InputError, match=r"on sm89, and the other.*on sm80"):
        place([new], [old], "cuda", queues)


def test_a_job_on_a_full_disk_names_the_folder(bundles, small_disk, tmp_path, tmp_path_factory, monkeypatch):
    entering, disk = small_disk
    stock(Settings(data_dir=(source := tmp_path_factory.mktemp("source"))), {"old": bundles["old"]})
    shutil.copytree(source, disk / "data")
    with zipfile.ZipFile(content := io.BytesIO(greys.dataset()), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("larger than the disk", bytes(9 << 20))
    monkeypatch.setattr(Server, "command", [*entering, *COMMAND])
    with Server(tmp_path) as server:
        failed = evaluate(server, "old", content.getvalue()).json()
        assert f"The disk that holds {server.data_dir} is full" in failed["error"]
        # The upload fits, and the bundle, which has the weights twice, does not.
        (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free - (1200 << 10)))
        weights = np.random.default_rng(0).random((256, 512), np.float32)
        wide = model("(float[1,256] x) => (float[1,512] y) { y = MatMul(x, w) }", w=weights)
        failed = server.submit(("a.onnx", wide.SerializeToString()), precision="fp32", verify=False).json()
        assert f"The disk that holds {server.data_dir} is full" in failed["error"]
        assert not list(disk.glob("data/scratch/*/*"))
