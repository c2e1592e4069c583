"""Each mistake gets its answer in the user's terms, and with the advice applied the program finishes."""

from typing import NamedTuple, Optional

import pytest
from harness import GPUGUARD, LIGHTNING, PROGRAMS, TORCH, line_of, torchrun

MISTAKES = PROGRAMS / "mistakes.py"
MISMATCH, UNEVEN, EXCEPTION = "collective_mismatch", "uneven_inputs", "rank_exception"


class Answer(NamedTuple):
    cause: str
    culprits: Optional[list]
    """``None`` where it depends on which rank is faster."""
    says: str
    fix: str
    applies: bool = True


ANSWERS = {
    "ExtraKey": Answer(MISMATCH, [1], "Rank 1 logged `iou_rare` at", "drop sync_dist=True"),
    "MissingKey": Answer(MISMATCH, [2], "Rank 2 did not log `depth`", "Log this one on every rank"),
    "LogOnRankZero": Answer(MISMATCH, [0], "Rank 0 logged `loss` at", "rank check `if self.trainer.is_global_zero"),
    "ProgressBar": Answer(MISMATCH, [0], "progress bar reduced `loss`", "on_epoch=False"),
    "UnsyncedMonitor": Answer(MISMATCH, [], "ModelCheckpoint decides by `error`", "with sync_dist=True"),
    "MetricNeverUpdated": Answer(
        MISMATCH if TORCH >= (2, 1) else EXCEPTION, [1], "Rank 1 never updated `area`", "pass empty tensors"
    ),
    "ComputeOnRankZero": Answer(MISMATCH, [0], "a metric's compute()", "rank check `if self.global_rank == 0"),
    "FreshZeroLoss": Answer(
        MISMATCH, [1], "Rank 1 reduced no gradients in step 3.", "`sum(p.sum() for p in model.parameters()) * 0`"
    ),
    "SkipsNaN": Answer(
        EXCEPTION, [1], "by returning None", "reduce_boolean_decision(skip, all=False)", LIGHTNING >= (2, 3)
    ),
    "UnusedOnOneRank": Answer(
        MISMATCH if LIGHTNING >= (2, 5, 2) else EXCEPTION,  # since then each batch starts with a broadcast
        [1],
        "`aux_head.weight` got no gradient on rank 1.",
        "find_unused",
    ),
    "UnusedEverywhere": Answer(EXCEPTION, None, "`aux_head.weight` got no gradient", "find_unused_parameters"),
    "ReentrantCheckpoint": Answer(EXCEPTION, None, "ready only once", "use_reentrant=False"),
    "SaveOnRankZero": Answer(MISMATCH, [0], "trainer.save_checkpoint", "rank check", LIGHTNING >= (2, 1)),
    "LogDirOnRankZero": Answer(MISMATCH, [0], "trainer.log_dir", "rank check `if self.global_rank != 0"),
    "BarrierByData": Answer(MISMATCH, [1], "barrier", "Find why only some ranks reach this line."),
    "TestOnRankZero": Answer(MISMATCH, [0], "Rank 0 called trainer.test, and rank 1 did not.", "on every rank"),
    "GatherOwnSize": Answer(MISMATCH, [], "all_gather", "use all_gather_object"),
    "ReceiveFirst": Answer(MISMATCH, [], "recv", "isend and irecv"),
    "UnevenTraining": Answer(UNEVEN, [1], "Rank 1 ran out of train batches", "lit_gpuguard.EvenSteps()"),
    "UnevenValidation": Answer(UNEVEN, [1], "Rank 1 ran out of validation batches", "lit_gpuguard.EvenSteps()"),
    "StopOnOneRank": Answer(UNEVEN, [1], "Rank 1 stopped the loop", "reduce_boolean_decision(stop, all=False)"),
    "UnseededSplit": Answer(UNEVEN, [0], "differ in length (rank 0: 32; rank 1: 40)", "seed_everything"),
    "SwallowedStop": Answer(UNEVEN, [1], "by a StopIteration", "Catch it on this line"),
    "ManualSkip": Answer(MISMATCH, [1], "skipped a backward pass", "* 0", applies=LIGHTNING >= (2, 5, 2)),
    "ListsDiffer": Answer(MISMATCH, [], "`scores.found` differs in length", 'dist_reduce_fx="cat"'),
    # On Lightning 2.0 no collective holds rank 0 back, and it has left the fit with what it had logged.
    "MonitorMissing": Answer(EXCEPTION, [1], "`auc`", "on every rank", applies=LIGHTNING >= (2, 1)),
    "WorkerError": Answer(EXCEPTION, [0], "IndexError", "Fix this exception"),
}
WARNINGS = {
    "KeysDiffer": ("mixed metrics", "`psnr_indoor` and `psnr_outdoor` as one value", "drop sync_dist=True"),
    "KeysInOwnOrder": ("mixed metrics", "`depth` and `normal` as one value in step 0", "in the same order"),
    "Densifies": ("replicas differ", "`means`, first seen at step 8", "same_on_all_ranks"),
    "PlainBackward": ("replicas differ", "reduced no gradient", "self.manual_backward(loss)"),
    "MovedAndBack": ("replicas differ", "moved to another device", "move a copy"),
    "OwnPlateau": ("replicas differ", "`lr` is", "sync_dist=True"),
    "WholeStream": ("same batches", "islice"),
    "SeedsEachEpoch": ("same order", "add the epoch to its seed"),
    "InitialisesLate": ("replicas differ", "`net.weight`, first seen at step 0", "broadcast(parameter.data, src=0)"),
    "OwnLearningRate": ("replicas differ", "`lr` is", "values that all ranks share"),
}


def marked_line(name):
    return line_of(name, MISTAKES) if f"# <{name}>" in MISTAKES.read_text() else None


def assert_fix_works(lab, name, device):
    lab.clear()
    lab.assert_healthy(lab.run(MISTAKES, name, "fixed", env={"TEST_DEVICE": device}))
    assert len(set(lab.weights())) == 1  # the program writes only finite ones


def on_each_device_and_in_ci(names, *chosen):
    in_ci = {name: [pytest.mark.nccl_in_ci] * (name in chosen) for name in names}
    on_gpus = [pytest.param(name, "cuda", marks=[pytest.mark.gpu(count=3), *in_ci[name]]) for name in names]
    return pytest.mark.parametrize(("name", "device"), [*((name, "cpu") for name in names), *on_gpus])


@on_each_device_and_in_ci(ANSWERS, "ExtraKey", "UnevenValidation")
def test_a_mistake_is_named_and_its_fix_works(lab, name, device):
    answer = ANSWERS[name]
    if not answer.applies or (device == "cpu" and TORCH < (2, 8) and answer.cause != EXCEPTION):
        pytest.skip("these versions cannot have it, or cannot prove it")
    job = lab.run(MISTAKES, name, env={"TEST_DEVICE": device})
    culprits = lab.reports()[0]["verdict"]["culprit_ranks"] if answer.culprits is None else answer.culprits
    verdict = lab.assert_verdict(job, answer.cause, culprits)["verdict"]
    assert answer.says in " ".join([verdict["summary"], *verdict["details"]]), job.output
    assert answer.fix in verdict["advice"][0], job.output
    assert ("rank check" in verdict["advice"][0]) == name.endswith("OnRankZero") or name in (
        "ExtraKey",
        "TestOnRankZero",
    )
    location = verdict["location"] or {"line": None, "code": ""}
    assert marked_line(name) in (None, location["line"]) and ".fit(" not in location["code"], job.output
    assert_fix_works(lab, name, device)


@on_each_device_and_in_ci(WARNINGS, "Densifies")
def test_a_silent_mistake_gets_one_warning_and_its_fix_works(lab, name, device):
    kind, *phrases = WARNINGS[name]
    job = lab.run(MISTAKES, name, env={"TEST_DEVICE": device})
    warning = lab.assert_warning(job, kind)
    assert all(phrase in warning for phrase in phrases), warning
    assert marked_line(name) is None or f"mistakes.py:{marked_line(name)} in" in warning
    assert_fix_works(lab, name, device)


def test_a_dummy_loader_may_give_every_rank_the_same(lab):
    lab.assert_healthy(lab.run(MISTAKES, "DummyLoader"))


TWO_LOADERS = """
from torch.utils.data import DataLoader
from common import Base, make_trainer, points
class Model(Base):
    def training_step(self, batches, index):
        return sum(map(self.loss, batches))
make_trainer().fit(Model(), [DataLoader(points(size), batch_size=4, shuffle=True) for size in (64, 400)])
"""


def test_a_loader_that_lightning_cycles_repeats_no_epoch(lab):
    env = {"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{MISTAKES.parent}"}
    lab.assert_healthy(lab.run(lab.script(TWO_LOADERS), env=env))


OCCASIONAL = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
due = [(0, 1, 2, 30), (0, 1, 2)][dist.get_rank()]
for step in range(40):
    model(torch.ones(4)).sum().backward()
    if step in due:
        dist.barrier()
"""


@pytest.mark.recorder
def test_a_rank_is_not_blamed_for_an_occasional_call_that_its_peer_has_skipped(lab):
    job = lab.run(*GPUGUARD, "run", "--", *torchrun(2), lab.script(OCCASIONAL))
    lab.assert_verdict(job, MISMATCH, [], statuses=(1, 124))


OWN_LOOP = """
import sys, torch, torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
torch.manual_seed(0)
model, points = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1)), torch.randn(96, 6)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
if sys.argv[1] == "bypass":
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
sampler, previews = DistributedSampler(points), iter(DataLoader(points))
for epoch in range(4):
    sampler.set_epoch(epoch * (sys.argv[1] != "one epoch"))
    next(previews)
    for batch in DataLoader(points, 4, sampler=sampler):
        optimizer.zero_grad()
        (model.module if sys.argv[1] == "bypass" else model)(batch).square().mean().backward()
        optimizer.step()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("variant", "kind", "fix"),
    [
        ("bypass", "replicas differ", "Call the DDP wrapper"),
        ("one epoch", "same order", "set_epoch"),
        ("fixed", "", ""),
    ],
)
def test_a_plain_loop_gets_the_warnings_too(lab, variant, kind, fix):
    job = lab.run(*GPUGUARD, "run", "--", *torchrun(2), lab.script(OWN_LOOP), variant)
    if kind:
        assert fix in lab.assert_warning(job, kind)
    else:
        lab.assert_healthy(job)


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["KeysDiffer", "Densifies"])
def test_checks_can_be_turned_off(lab, name):
    lab.assert_warning(lab.run(MISTAKES, name), WARNINGS[name][0])
    lab.clear()
    lab.assert_healthy(lab.run(MISTAKES, name, env={"GPUGUARD_CHECKS": "0"}))
