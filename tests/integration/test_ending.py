"""Ending a job loses nothing: ranks unwind, files are finished, and loggers keep every step."""

import csv
import gzip
import json

import pytest
from conftest import on_each_device
from harness import ENDED, GPUGUARD, PROGRAMS, TORCH, torchrun, wait_for

STEPS = list(range(12))
QUICK = {"hang_timeout": 3}


def start(lab, **options):
    return lab.start(PROGRAMS / "cleaning_up.py", json.dumps(options), env={"WANDB_SILENT": "true"})


def marks(lab, name):
    return sorted(int(file.name[-1]) for file in lab.folder.glob(f"{name}?"))


def assert_rows_are_whole(lab, rank):
    expected = "".join(f"{step}\n" for step in STEPS)
    assert (lab.folder / f"rows{rank}.txt").read_text() == expected
    assert gzip.decompress((lab.folder / f"rows{rank}.gz").read_bytes()).decode() == expected


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param("throw", "rank_exception", marks=pytest.mark.oldest),
        ("log_synced", "collective_mismatch"),
        ("block", "rank_stalled"),
        ("spin_in_python", "rank_stalled"),
    ],
)
def test_every_rank_unwinds(lab, fault, cause):
    job = start(lab, fault=fault, settings=QUICK if cause == "rank_stalled" else {})
    assert job.wait().status == ENDED and lab.reports()[0]["verdict"]["cause"] == cause, job.output
    assert marks(lab, "on_exception") == marks(lab, "finally") == marks(lab, "atexit") == [0, 1]
    assert "Connection" not in job.output
    for rank in (0, 1):
        assert_rows_are_whole(lab, rank)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_that_catches_everything_does_not_exit_with_0(lab, ranks):
    job = start(lab, ranks=ranks, rank=0, catches=True, settings=QUICK)
    lab.assert_verdict(job, "rank_stalled", [0], "block")


@pytest.mark.parametrize("clean_up", ["exit_with_0", "try_for_ever"])
def test_a_script_can_neither_hide_its_end_nor_put_it_off(lab, clean_up):
    lab.assert_verdict(start(lab, fault="log_synced", clean_up=clean_up), "collective_mismatch", [1])


SKIPPING = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
for step in range(20):
    try:
        if step == 5 and dist.get_rank() == 1:
            time.sleep(1000)
        model(torch.ones(2)).sum().backward()
    except RuntimeError:
        continue
open("final.pt", "w").close()
"""


def test_a_loop_that_skips_bad_batches_does_not_save_as_if_it_had_finished(lab):
    job = lab.run(*GPUGUARD, "run", "--barrier-timeout", "3", "--", *torchrun(2), lab.script(SKIPPING))
    assert job.status and lab.reports()[0]["verdict"]["cause"] == "rank_stalled", job.output
    assert not (lab.folder / "final.pt").exists()


def test_a_background_script_with_work_left_finishes_after_a_failure(lab):
    lab.assert_verdict(start(lab, fault="throw", beside="copy_later"), "rank_exception", [1])
    assert (lab.folder / "copied").exists()


def read_wandb(lab):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = lab.folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pending, records = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):  # LevelDB's log format, in blocks of 32 KiB
        if (left := 32768 - at % 32768) < 7:
            at += left
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""
    return records


@pytest.mark.parametrize(
    "options",
    [
        {"fault": "log_synced"},
        {"fault": "log_synced", "start": "fork"},
        {"fault": "hold_gil", "rank": 0, "settings": {"hang_timeout": 15}},
        {"fault": "throw", "rank": 0, "ranks": 1},
        pytest.param({"fault": "log_synced", "device": "cuda"}, marks=pytest.mark.gpu(count=2)),
    ],
    ids=["deadlock", "forked ranks", "a rank that cannot unwind", "exception", "NCCL"],
)
def test_loggers_keep_every_step_and_show_the_verdict(lab, options):
    pytest.importorskip("wandb")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = start(lab, loggers=True, **options).wait()
    lab.assert_nothing_left()
    summary = lab.reports()[0]["verdict"]["summary"]
    with open(lab.folder / "csv/lightning_logs/version_0/metrics.csv") as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == STEPS, job.output
    events = EventAccumulator(str(lab.folder / "tensorboard/lightning_logs/version_0")).Reload()
    assert [event.step for event in events.Scalars("loss")] == STEPS
    assert summary in events.Tensors("gpuguard/verdict/text_summary")[0].tensor_proto.string_val[0].decode()
    records = read_wandb(lab)
    assert sum(record.HasField("history") for record in records) == len(STEPS)
    assert [record.exit.exit_code != 0 for record in records if record.HasField("exit")] == [True]
    shown = [item.value_json for record in records for item in record.summary.update if item.key == "gpuguard/verdict"]
    assert summary in json.loads(shown[0])
    assert {file.read_text() for file in lab.folder.glob("finalized*")} == {"failed\n"}
    assert_rows_are_whole(lab, 0)


@pytest.mark.parametrize(
    ("beside", "file", "content"),
    [("write_slowly", "mesh.obj", "v 0 0 0\n" * 14), ("encode_slowly", "video.txt", "first\nlast\n")],
)
def test_a_file_that_is_being_written_is_finished(lab, beside, file, content):
    lab.assert_verdict(start(lab, fault="throw", beside=beside), "rank_exception", [1])
    assert (lab.folder / file).read_text() == content


def test_a_copy_that_is_under_way_and_an_upload_of_the_clean_up_are_left_running(lab):
    job = start(lab, fault="throw", beside="copy_in_background", clean_up="upload")
    lab.assert_verdict(job, "rank_exception", [1])
    assert (lab.folder / "copy").read_text() == "whole" and (lab.folder / "uploaded").exists()
    assert "Left running" in job.output


@on_each_device
def test_queued_checkpoints_are_written_and_the_verdict_knows_of_them(lab, device):
    job = start(lab, fault="log_synced", queues_checkpoints=True, device=device).wait()
    kept = lab.reports()[0]["checkpoint"]
    assert (kept["step"], kept["steps_lost"]) == (12, 0), job.output
    saved = {file.stem for file in lab.folder.glob("saved/*")}
    if saved == {"step=4", "step=8"} and device == "cuda" and TORCH < (2, 1):  # its copy is behind the stuck call
        assert "could not finish saved/step=12.ckpt" in wait_for(lambda: not lab.sentinels() and job.output)
    else:
        assert saved == {"step=4", "step=8", "step=12"}


@pytest.mark.nccl_in_ci
@on_each_device
def test_clean_up_that_meets_in_a_collective_does_not_bring_the_hang_back(lab, device):
    job = start(lab, fault="block", rank=0, clean_up="meet", device=device, settings={"barrier_timeout": 3})
    lab.assert_verdict(job, "rank_stalled", [0], "block")
    assert 0 in marks(lab, "after_barrier") and marks(lab, "atexit") == [0, 1]


@pytest.mark.gpu(count=2)
def test_on_nccl_the_rank_that_raised_unwinds_and_its_peer_keeps_its_files(lab):
    lab.assert_verdict(start(lab, fault="throw", device="cuda"), "rank_exception", [1], "throw")
    assert marks(lab, "finally") == [1] and marks(lab, "atexit") == [0, 1]
    for rank in (0, 1):
        assert_rows_are_whole(lab, rank)


@pytest.mark.gpu(count=2)
@pytest.mark.virtual_gpus
@pytest.mark.parametrize("ranks", [1, 2])
def test_clean_up_behind_a_stuck_kernel_does_not_bring_the_hang_back(lab, ranks):
    options = {"fault": "stick_and_sleep", "rank": 0, "clean_up": "read_gpu", "settings": {"hang_timeout": 10}}
    job = start(lab, device="cuda", ranks=ranks, **options)
    wait_for(lab.reports)
    assert job.wait().status == ENDED and 0 in marks(lab, "on_exception") and 0 in marks(lab, "atexit"), job.output
    assert_rows_are_whole(lab, 0)
