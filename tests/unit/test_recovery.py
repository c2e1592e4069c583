"""The parts of recovery that need no job: the overlay, the slots, the journal, and the choice of a fit."""

import array
import collections
import io
import json
import multiprocessing
import operator
import random
import time
import types

import numpy as np
import pytest
import torch

from lit_gpuguard.launchers import is_earlier
from lit_gpuguard.launchers.start import Start
from lit_gpuguard.rank.peers import Peers
from lit_gpuguard.recovery import Place, choice, fingerprints, journal, pickles, side_effects, summaries
from lit_gpuguard.recovery.archive import Archive, Manifest, Milestone, RankPart
from lit_gpuguard.recovery.identity import Identity
from lit_gpuguard.recovery.masks import mask
from lit_gpuguard.recovery.object_graph import ObjectGraph
from lit_gpuguard.recovery.overlay import MissingObjectError, Overlay
from lit_gpuguard.recovery.rank_state import RankState
from lit_gpuguard.recovery.snapshotter import Part, Snapshotter
from lit_gpuguard.recovery.writer import FitWriter

pytestmark = pytest.mark.oldest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def build():
    """A training with no framework."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    return types.SimpleNamespace(
        model=model, optimizer=torch.optim.Adam(model.parameters()), seen=[], rng=random.Random(1)
    )


def train(run, steps):
    for _ in range(steps):
        run.seen.append(run.rng.random())
        run.optimizer.zero_grad()
        (run.model(torch.ones(3)) * sum(run.seen)).square().sum().backward()
        run.optimizer.step()


def graph_of(run):
    return ObjectGraph({"run": run}, run.model.parameters(), lambda _: False)


def copy(snapshotter, graph, step):
    def make_part():
        storages = pickles.Storages()
        checkpoint = pickles.dump_checkpoint({"step": step}, storages)
        manifest = Manifest("fit", step, step, Milestone.BEFORE_BATCH, 1)
        return Part(manifest, storages, RankState(graph).dump({}, storages), {}, checkpoint)

    return snapshotter.take(make_part)


def writer_of(snapshotter, folder):
    writer = FitWriter(Place("fit", str(folder)))
    writer.slots_by_rank[0] = snapshotter.fds
    return writer


def overlay_onto(run, path):
    return Overlay(graph_of(run), RankPart(Archive.open(path), 0), torch.device("cpu"), is_restart=True)


@pytest.mark.parametrize("seed", range(5))
def test_a_training_that_is_copied_at_any_steps_goes_on_alike(tmp_path, seed):
    first, snapshotter = build(), Snapshotter(Peers())
    graph, rng = graph_of(first), random.Random(seed)
    for _ in range(rng.randrange(1, 4)):
        train(first, rng.randrange(1, 5))
        assert copy(snapshotter, graph, len(first.seen)).is_taken
    written = writer_of(snapshotter, tmp_path).write()
    assert written.step == len(first.seen) == torch.load(written.path)["step"]
    overlay = overlay_onto(second := build(), written.path)
    overlay.apply(overlay.load())
    train(first, 3)
    train(second, 3)
    assert second.seen == first.seen and torch.equal(second.model.weight, first.model.weight)


class Tally:
    count = 0


def count(tally):
    tally.count += 1


def nest(value, depth):
    return nest([value], depth - 1) if depth else value


def unnest(value):
    return unnest(value[0]) if isinstance(value[0], list) else value


def make_frame():
    return pytest.importorskip("pandas").DataFrame({"seen": [0, 0], "name": ["a", "b"]})


def set_first(value):
    value[0] = 1


first_of, LONG = operator.itemgetter(0), range(5000)
CHANGES_IN_PLACE = {
    "long list of numbers": (lambda: [0 for _ in LONG], set_first, first_of),
    "long list of lists": (lambda: [[0] for _ in LONG], lambda rows: set_first(rows[7]), lambda rows: rows[7][0]),
    "long dict of tensors": (lambda: {i: torch.zeros(1) for i in LONG}, lambda d: d[7].add_(1), lambda d: d[7]),
    "long list of arrays": (lambda: [np.zeros(1) for _ in LONG], lambda rows: set_first(rows[7]), lambda rows: rows[7]),
    "long list of objects": (lambda: [Tally() for _ in LONG], lambda rows: count(rows[7]), lambda rows: rows[7].count),
    "deep list": (lambda: nest([0], 12), lambda rows: set_first(unnest(rows)), lambda rows: unnest(rows)[0]),
    "object in a set": (lambda: {Tally()}, lambda one: count(*one), lambda one: next(iter(one)).count),
    "bytearray": (lambda: bytearray(2), set_first, first_of),
    "array": (lambda: array.array("i", [0]), set_first, first_of),
    "UserList": (lambda: collections.UserList([0]), set_first, first_of),
    "array of objects": (lambda: np.array([0, None]), set_first, first_of),
    "masked array": (lambda: np.ma.zeros(2), set_first, first_of),
    "DataFrame": (make_frame, lambda frame: operator.setitem(frame.iat, (0, 0), 1), lambda frame: frame.iat[0, 0]),
    "shared value": (lambda: multiprocessing.Value("i"), lambda v: setattr(v, "value", 1), lambda v: v.value),
}


@pytest.mark.parametrize("kind", CHANGES_IN_PLACE)
def test_a_change_in_place_comes_back_and_no_change_is_not_saved(tmp_path, kind):
    make, change, read = CHANGES_IN_PLACE[kind]
    first, second, snapshotter = build(), build(), Snapshotter(Peers())
    first.kept, second.kept = make(), make()
    graph = graph_of(first)
    assert not {field.name for field in graph.find_changes().fields} & {"kept", "value"}
    change(first.kept)
    copy(snapshotter, graph, 1)
    overlay = overlay_onto(second, writer_of(snapshotter, tmp_path).write().path)
    assert read(second.kept) == 0
    overlay.apply(overlay.load())
    assert read(second.kept) == 1


@pytest.mark.parametrize("rows", [0, 1 << 38])
def test_a_memory_map_that_is_too_large_for_a_copy_is_never_read(tmp_path, rows):
    dataset = torch.utils.data.Dataset()
    state = RankState(ObjectGraph({"data": dataset}, [], lambda _: False))
    dataset.frames = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(1 + rows,))
    (tmp_path / "sparse").unlink()
    state.dump({}, pickles.Storages())
    assert state.unsaved == ["data.frames"] * bool(rows)


def test_gradients_in_a_bucket_are_not_copied_one_by_one():
    bucket, storages = torch.zeros(8, 1 << 16), pickles.Storages()
    storages.kept_whole = {bucket.data_ptr()}
    pickles.dump_state(list(bucket), storages, None)
    assert [storage.data_ptr() for storage in storages.all] == [bucket.data_ptr()]


def test_a_large_dataset_does_not_hide_the_roots_after_it(monkeypatch):
    monkeypatch.setattr("lit_gpuguard.recovery.object_graph._MOST_OBJECTS", 20)
    roots = {"data": types.SimpleNamespace(cameras=[Tally() for _ in range(50)]), "callback": Tally()}
    graph = ObjectGraph(roots, [], lambda _: False)
    count(roots["callback"])
    assert [(field.owner, field.name) for field in graph.find_changes().fields] == [(("callback",), "count")]


def test_a_copy_that_does_not_fit_is_refused_before_anything_changes(tmp_path):
    first, second, snapshotter = build(), build(), Snapshotter(Peers())
    first.helper = types.SimpleNamespace(count=0)
    graph = graph_of(first)
    train(first, 1)
    first.helper.count = 1
    copy(snapshotter, graph, 1)
    with pytest.raises(MissingObjectError, match=r"run\.helper"):
        overlay_onto(second, writer_of(snapshotter, tmp_path).write().path).load()
    assert torch.equal(second.model.weight, build().model.weight)


def test_a_slot_that_was_left_half_filled_is_passed_over(tmp_path, monkeypatch):
    run, snapshotter = build(), Snapshotter(Peers())
    graph = graph_of(run)
    copy(snapshotter, graph, 1)
    copy(snapshotter, graph, 2)
    monkeypatch.setattr("lit_gpuguard.recovery.snapshotter._copy_storages", lambda *_: 1 / 0)
    assert copy(snapshotter, graph, 3).failed_rank == 0
    assert writer_of(snapshotter, tmp_path).write().step == 2


def test_of_two_nodes_on_one_disk_only_the_first_writes(tmp_path):
    snapshotter = Snapshotter(Peers())
    copy(snapshotter, graph_of(build()), 1)
    writer_of(snapshotter, tmp_path / "shared").write()
    inode = (tmp_path / "shared/rescue.ckpt").stat().st_ino
    assert writer_of(snapshotter, tmp_path / "shared").write().step == 1
    assert [file.stat().st_ino for file in tmp_path.glob("shared/*.ckpt")] == [inode]


@pytest.mark.parametrize("seed", range(20))
def test_a_value_that_moves_changes_the_fingerprint(seed):
    rng = random.Random(seed)
    size = rng.randrange(2, 20_000)
    one, other = torch.zeros(size), torch.zeros(size)
    first, second = rng.sample(range(size), 2)
    one[first] = other[second] = 1
    digests = fingerprints.of_storages([t.untyped_storage() for t in (one, other, one.clone())], summed={0, 1, 2})
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(
    ("hook", "is_harmless"),
    [
        (lambda folder: torch.nn.Linear(2, 2).half().state_dict(), True),
        (lambda folder: torch.save({}, folder / "export"), False),
        (lambda folder: (folder / "export").write_text(""), False),
        (lambda folder: (folder / "export").mkdir(), False),
        (lambda folder: torch.ones(1).numpy().tofile(str(folder / "export")), False),
        (lambda folder: torch.distributed.barrier(), False),
    ],
)
def test_a_hook_is_stopped_before_it_acts(tmp_path, hook, is_harmless):
    assert side_effects.run_harmlessly(lambda: hook(tmp_path), io.StringIO()) == is_harmless
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("form", ["%Y-%m-%d/%H-%M-%S", "%Y%m%d-%H%M%S", "%Y%m%d_%H%M", "%b%d_%H-%M-%S", "%s", "%FT%T"])
def test_the_time_of_a_launch_is_masked_and_the_rest_of_a_name_is_not(form):
    times = [time.localtime(time.time() + random.Random(seed).randrange(10**6)) for seed in range(30)]
    assert len({mask(f"fold1/{time.strftime(form, each)}/x") for each in times}) == 1
    assert mask(f"fold1/{time.strftime(form)}") != mask(f"fold2/{time.strftime(form)}")


@pytest.mark.parametrize("name", ["scene0011_00", "kitti/2011_09_26", "resnet101", "--lr=0.000001", "seed=123456"])
def test_names_that_mean_something_are_kept(name):
    assert mask(name) == name


def test_only_the_loops_around_the_call_name_a_fit():
    for _earlier in range(2):
        pass
    found = []
    for fold, rate in [(0, 0.1), (1, 0.1)]:  # noqa: B007
        found.append(summaries.of_caller())
    assert found[0].differences(found[1]) == ["loop variable fold"]
    assert "loop variable _earlier" not in found[0].facts


def record(name, is_finished=False, hint="", **facts):
    return journal.FitRecord(
        name, [Start("job", 0)], Identity(facts, {"line": hint}, {}), name, is_finished=is_finished
    )


def test_a_fit_gets_only_its_own_record():
    records = [record("first", True, "a", rate="1"), record("second", False, "b", rate="2")]

    def find(hint, **facts):
        same = choice.find_same(records, Identity(facts, {"line": hint}, {}))
        return same and same.fit

    assert [find("a", rate="1"), find("b", rate="1"), find("a", rate="2"), find("b", rate="3")] == [
        *("first", None, "second", None)
    ]


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ([("slurm", 0), ("run a", 2)], [("slurm", 1), ("run b", 0)], True),
        ([("slurm", 0), ("run a", 0)], [("slurm", 0), ("run a", 1)], True),
        ([("slurm", 0), ("run a", 0)], [("slurm", 0), ("run b", 1)], False),
        ([("slurm", 1)], [("slurm", 1)], False),
    ],
)
def test_only_a_restart_makes_a_start_an_earlier_one(theirs, ours, expected):
    assert is_earlier([Start(*each) for each in theirs], [Start(*each) for each in ours]) == expected


def test_a_record_is_found_without_the_cache(tmp_path, monkeypatch):
    saved = record("a")
    saved.folder = journal.folder_of("a", str(tmp_path))
    assert journal.save(saved)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a new container"))
    assert journal.find("job", str(tmp_path)) == [saved] and journal.find("another job", str(tmp_path)) == []


def test_only_finished_fits_of_jobs_that_are_over_lose_their_copies(tmp_path, monkeypatch):
    for name, is_finished in (("finished", True), ("failed", False)):
        saved = record(name, is_finished)
        saved.folder = journal.folder_of(name, str(tmp_path))
        journal.save(saved)
    monkeypatch.setattr(journal, "_FINISHED_KEPT_S", 0)
    journal.prune(running_job="job")
    assert len(list(tmp_path.glob("rescue-*"))) == 2
    journal.forget("job", has_succeeded=True)
    assert [folder.name for folder in tmp_path.glob("rescue-*")] == ["rescue-failed"]


def test_the_notes_of_release_0_2_are_read(tmp_path):
    note = tmp_path / "cache/gpuguard/restarts" / f"{journal.digest('job')}-{journal.digest('fit')}-host-0"
    note.parent.mkdir(parents=True)
    note.write_text("\n" + json.dumps({"/a.ckpt": 6}) + "\n" + json.dumps({"/rescue.ckpt": 11}) + '\n{"/cut')
    assert [save[:2] for save in journal.read_notes_of_0_2("job", "fit")] == [("/a.ckpt", 6), ("/rescue.ckpt", 11)]
