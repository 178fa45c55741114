"""What holds a move back, in both stores: a name's gate, and the changes that a protected name refuses."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import pytest
import sqlalchemy as sa

import trtbuild
from tests.release.answers import ARCHIVE, RELEASES
from tests.store.test_store import built, settings, store  # noqa: F401
from tests.support import greys
from trtbuild.core.bundle.manifest import Manifest, Quantization
from trtbuild.evaluation.gate import judge
from trtbuild_api.service.ids import new_id
from trtbuild_api.service.jobs.scoring import _comparison
from trtbuild_api.service.problems import ConflictError
from trtbuild_api.service.schemas import Gate, PruneRule, Score
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.builds import NewPart
from trtbuild_api.service.store.changes import UNCOMPARED, changes_between
from trtbuild_api.service.store.pruning import prune
from trtbuild_api.service.store.tables import BuildRow

# ruff: noqa: F811
FAIR, BETTER, BLIND = [0.7] * 10, [0.9] * 10, [0] + [1] * 9


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    (path := tmp_path_factory.mktemp("gate") / "a.onnx").write_bytes(greys.detector(1))
    return trtbuild.build(path, **greys.OPTIONS)


@pytest.fixture
def build(store, bundle):
    """Stores a new engine, unless it is given the `key` of an earlier one."""

    def build(name=None, key=None, **edits):
        manifest = Manifest.model_validate(edited(bundle.manifest, edits))
        return built(store, {"sm89": replace(bundle, manifest=manifest)}, key or new_id("bld"), name=name)

    return build


@pytest.fixture
def live(store, build):
    first = build("live", "first")
    store.names.point("live", None, gate=Gate())
    return first


def edited(manifest, edits):
    fields = manifest.model_dump(mode="json")
    for path, value in edits.items():
        part, _, key = path.rpartition(".")
        (fields[part] if part else fields)[key] = value
    return fields


def metrics(values, names=greys.NAMES):
    classes = [{"label": k, "name": names[k], "map50_95": value} for k, value in enumerate(values)]
    return {"box": {"map50_95": sum(values) / len(values), "classes": classes}}


def queue(store, new, old, dataset="0", **options):
    part = NewPart(job_id := new_id("evl"), "q", {"against": old.engine_ids[0]})
    return store.evaluations.add(job_id, part, new.engine_ids[0], "val.zip", dataset * 64, options).id


def compare(store, new, values, old, baseline=FAIR, *, names=greys.NAMES, skipped=(), notes=(), **keywords):
    job_id, verdict = (
        queue(store, new, old, **keywords),
        judge(metrics(values, names), metrics(baseline, names)),
    )
    score = Score(
        metric="box.map50_95",
        value=verdict.score,
        metrics=metrics(values, names),
        images=10,
        device="cpu",
        ran_on="",
        notes=notes,
        skipped=skipped,
        comparison=_comparison(verdict),
    )
    store.parts.finish_evaluation(store.parts.claim("w"), score)
    return job_id


def failures(store, build, **keywords):
    move = store.names.point("live", build.id, dry_run=True, **keywords)
    assert move.refused == bool(move.failures)
    return " ".join(move.failures)


def test_every_road_is_judged_and_force_is_recorded(store, build, live):
    blind = build("live", "blind")
    assert (blind.status, blind.move.refused) == ("failed", True)
    assert "No evaluation compares" in blind.error and "against=live" in blind.error
    evidence = compare(store, blind, BLIND, live)
    lost = "mAP50-95 of person fell from 0.7000 to 0.0000, by more than 0.05."
    assert build("live", "blind").move.failures == [lost]
    with pytest.raises(ConflictError, match="person fell"):
        store.names.point("live", blind.id, gate=False)
    with pytest.raises(ConflictError, match="has a gate"):
        store.names.delete("live")
    assert store.names.point("live", blind.id, force=True).forced
    with pytest.raises(ConflictError, match=r"all classes fell from 0.9000 to 0.7000.*5 more failures"):
        store.names.roll_back("live")
    forced, first = store.names.get("live").history
    assert (forced.forced, forced.failures, forced.evaluation_ids) == (True, [lost], [evidence])
    assert not (first.forced or forced.undone)
    assert store.names.roll_back("live", force=True).build_id == live.id


def test_a_move_that_passes_is_not_called_forced(store, build, live):
    assert build("live", "first").status == "succeeded"  # the same engine needs no comparison
    evidence = compare(store, better := build(), BETTER, live)
    assert store.names.point("live", better.id, force=True).evaluation_ids == [evidence]
    assert [move.forced for move in store.names.get("live").history] == [False] * 3


def test_the_limits_are_the_names_and_those_sent_with_the_move(store, build, live):
    compare(store, new := build(), [0.65] + [0.69] * 9, live)
    assert "all classes fell" in failures(store, new, gate=Gate(max_drop=1))
    store.names.point("live", None, gate=Gate(max_drop=0.014))
    assert not failures(store, new)
    assert store.names.point("live", None, gate=False).gate is None
    assert "person fell" in failures(store, new, gate=Gate(max_drop=1, max_class_drop=0.04))
    assert store.names.get("live").gate is None


def test_an_easier_dataset_undoes_no_failure(store, build, live):
    compare(store, new := build(), BLIND, live)
    compare(store, new, BETTER, live, dataset="1")
    compare(store, new, BETTER, live, split="train")
    assert "person fell" in failures(store, new)
    store.names.point("live", None, gate=Gate(dataset_sha256="2" * 64))
    assert "on the dataset 222" in failures(store, new)
    store.names.point("live", None, gate=Gate(dataset_sha256="1" * 64))
    assert not failures(store, new)


def test_what_a_score_cannot_show_does_not_pass(store, build, live):
    compare(store, new := build(), BETTER, live, size="64")
    assert "given a size" in failures(store, new)
    compare(store, new, BETTER, live, skipped=["a.png is no image."])
    assert "1 image(s) could not be scored" in failures(store, new)
    compare(store, timid := build(**{"options.conf": 0.9}), BETTER, live)
    assert "conf rises from 0.25 to 0.9" in failures(store, timid)
    compare(store, renamed := build(names=[*greys.NAMES[:-1], "other"]), BETTER[:-1], live, FAIR[:-1])
    assert "no class named 'thing 9'" in failures(store, renamed)


def test_a_flawed_comparison_still_shows_a_loss(store, build, live):
    compare(store, new := build(), BLIND, live, skipped=["a.png is no image."])
    compare(store, new, BETTER, live, dataset="1")
    assert "person fell" in failures(store, new)


def test_data_in_which_neither_finds_anything_proves_nothing(store, build, live):
    compare(store, new := build(), [0] * 10, live, [0] * 10)
    assert "both engines score 0" in failures(store, new)


@pytest.mark.parametrize("is_baseline", [True, False])
def test_data_that_drops_a_measured_class_hides_no_loss(store, build, live, is_baseline):
    compare(store, *((build(), BETTER, live) if is_baseline else (live, FAIR, build())))
    compare(store, new := build(), BETTER[1:], live, FAIR[1:], names=greys.NAMES[1:], dataset="1")
    assert "the box score of 'person'" in failures(store, new)
    store.names.point("live", None, gate=Gate(dataset_sha256="1" * 64))
    assert not failures(store, new)
    store.names.point("live", None, gate=Gate())
    compare(store, new, BETTER[:1], live, FAIR[:1], dataset="2")
    assert not failures(store, new)


def test_only_a_rebuild_that_changes_nothing_needs_no_comparison(store, build, live):
    def rebuild(**edits):
        made = build(**edits)
        with store.database.writing() as session:
            session.scalar(sa.select(BuildRow).filter_by(id=made.id)).rebuilt_from = live.engine_ids[0]
        return made

    same = rebuild()
    assert not failures(store, same)
    compare(store, same, BLIND, live)
    assert "person fell" in failures(store, same)
    assert "No evaluation" in failures(store, rebuild(**{"options.max_det": 1}))
    calibrated = dict.fromkeys(Quantization.model_fields, 1) | {
        "metric": "",
        "size": None,
        "scales": {"a": 1},
    }
    calibrated |= {"sensitive_layers": [], "unsuited_layers": []}
    assert "No evaluation" in failures(store, rebuild(quantization=calibrated))


def test_no_listing_grows_with_resubmissions(store, build, monkeypatch):
    monkeypatch.setattr("trtbuild_api.service.store.engines._MOST_BUILDS_LISTED", 2)
    ids = [build(name, "same").id for name in ("early", None, None)]
    (listed,) = store.engines.page(None, 9).items
    assert (listed.build_ids, listed.names) == (ids[1:], ["early"])
    assert store.engines.get(listed.id).build_ids == ids


def test_classes_are_paired_by_name():
    old, new = (
        metrics([0.1, 0.2, 0.3, 0.4], ["a_b", "x", "x", "gone"]),
        metrics([1] * 4, ["x", "x", "A b", "new"]),
    )
    assert [(x.name, x.score, x.baseline) for x in judge(new, old).classes] == [
        ("x", 1, 0.2), ("x", 1, 0.3), ("A b", 1, 0.1), ("new", 1, 0), ("gone", 0, 0.4),
    ]  # fmt: skip


def test_of_moves_at_once_the_later_ones_meet_the_new_engine(store, settings, build, live):
    def move(own, build):
        with suppress(ConflictError):
            return own.names.point("live", build.id).build_id

    for candidate in (candidates := [build() for _ in range(4)]):
        compare(store, candidate, BETTER, live)
    with closing(Store(settings) if settings.is_shared else store) as other, ThreadPoolExecutor(4) as people:
        (winner,) = filter(None, people.map(move, [store, other] * 2, candidates))
        assert [x.build_id for x in other.names.get("live").history] == [winner, live.id]


def test_a_comparison_keeps_its_baseline_from_pruning_and_ends_with_it(store, build):
    job_id = queue(store, build(), old := build())
    assert prune(store, PruneRule(keep=0)).engine_ids == []
    store.engines.delete(old.engine_ids[0])
    assert store.evaluations.get(job_id).status == "cancelled"


def test_no_listing_grows_with_the_dataset(store, build, live):
    many, values = [f"{number} {'long ' * 200}" for number in range(2000)], [0.5] * 2000
    job_id = compare(store, new := build(), values, live, [1] * 2000, names=many, notes=many)
    queue(store, new, live)
    store.parts.fail(store.parts.claim("w"), " ".join(many))
    assert len(failures(store, new)) < 2500
    with store.database.writing() as session:  # as schema 3 stored it
        row = session.scalar(sa.select(BuildRow).filter_by(id=job_id))
        row.score = {k: v for k, v in row.score.items() if k != "skipped_count"} | {"skipped": many}
    for page in (store.engines.page(None, 1), store.evaluations.page(None, 2)):
        assert len(page.model_dump_json()) < 70_000
    listed, whole = store.engines.get(new.engine_ids[0]).evaluation.score, store.evaluations.get(job_id).score
    assert (len(listed.skipped), listed.skipped_count, listed.notes[-1]) == (
        5,
        2000,
        "The log has 1981 more notes.",
    )
    assert (len(listed.comparison.classes), listed.metrics["box"].class_count) == (100, 2000)
    assert [x.name for x in whole.metrics["box"].classes] == many


@pytest.mark.parametrize(
    ("path", "value", "aspect"),
    [
        ("options.conf", 0.9, "thresholds"),
        ("options.iou", 0.1, "thresholds"),
        ("options.max_det", 3, "thresholds"),
        ("options.agnostic", True, "thresholds"),
        ("options.multi_label", True, "thresholds"),
        ("options.rect", True, "preprocessing"),
        ("letterbox.fit", "stretch", "preprocessing"),
        ("letterbox.fill", 0, "preprocessing"),
        ("letterbox.channels", "BGR", "preprocessing"),
        ("letterbox.mean", [0.5] * 3, "preprocessing"),
        ("head.end_to_end", True, "head"),
        ("head_format", "yolox", "head"),
        ("adapter.activation", "sigmoid", "head"),
        ("options.precision", "int8", "precision"),
    ],
)
def test_whatever_changes_a_default_answer_is_a_change(bundle, path, value, aspect):
    (change,) = changes_between(edited(bundle.manifest, {}), edited(bundle.manifest, {path: value}))
    assert (change.what, change.message.split()[0]) == (aspect, path.rpartition(".")[2])


def test_a_new_field_is_a_change_until_it_is_listed(bundle, monkeypatch):
    class Later(Manifest):
        sharpen: int = 0

    monkeypatch.setattr("trtbuild_api.service.store.changes.Manifest", Later)
    (change,) = changes_between(edited(bundle.manifest, {}), edited(bundle.manifest, {"sharpen": 2}))
    assert (change.what, change.message) == ("other", "sharpen changes from 0 to 2.")
    for path in UNCOMPARED:
        part, _, key = path.rpartition(".")
        assert hasattr(getattr(bundle.manifest, part) if part else bundle.manifest, key), path


@pytest.mark.parametrize(("release", "name"), [(RELEASES[0], "segment"), (RELEASES[1], "onnx-detector")])
def test_a_rebuild_of_a_released_bundle_is_no_change(tmp_path, release, name):
    shutil.unpack_archive(release / ARCHIVE, tmp_path, filter="data")
    folder = tmp_path / "bundles" / name
    rebuilt = trtbuild.build(folder, target="sm89", verify=False).manifest
    assert changes_between(json.loads((folder / "manifest.json").read_bytes()), edited(rebuilt, {})) == []
