"""Healthy programs that the guard's own checks and patches could disturb. ``test_same_as_stock.py`` has many more."""

import json
import os
import sys

import pytest
from conftest import stock_is_too_old
from harness import GPUGUARD, PROGRAMS


@pytest.fixture(autouse=True)
def with_programs(lab):
    lab.environment["PYTHONPATH"] += f"{os.pathsep}{PROGRAMS}"


@stock_is_too_old
def test_the_steps_of_a_compiled_optimizer_are_progress_and_are_counted(lab):
    command = [*GPUGUARD, "run", "--hang-timeout", "4", "--", sys.executable, PROGRAMS / "hidden_steps.py", "stall"]
    report = lab.assert_verdict(lab.run(*command), "rank_stalled", [0])
    assert report["ranks"][0]["step"] == 59  # the last one is seen only at the next backward pass


def test_a_nested_trainer_under_even_steps_and_a_frozen_network_on_one_rank(lab):
    source = """
import torch
from common import QUIET, Base, loader, make_trainer, pl
from lit_gpuguard import EvenSteps
class Probe(Base):
    def validation_step(self, batch, index): pass
class Model(Base):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.vocoder = torch.nn.Linear(4, 4).requires_grad_(False)
            pl.Trainer(devices=1, accelerator="cpu", **QUIET).validate(Probe(), loader(8), verbose=False)
make_trainer(callbacks=[EvenSteps()], max_epochs=3).fit(Model(), loader())
"""
    lab.assert_healthy(lab.run(lab.script(source)))


def test_a_sweep_under_the_wrapper_goes_on_after_a_failed_trial(lab):
    source = """
import time, torch
from common import QUIET, Base, loader, pl
class Model(Base):
    def on_train_end(self):
        assert not self.diverges
        time.sleep(7)
for diverges in (True, False):
    model = Model()
    model.diverges = diverges
    try:
        pl.Trainer(strategy="ddp_fork", accelerator="cpu", devices=2, max_epochs=1, **QUIET).fit(model, loader())
        print("trial done")
    except torch.multiprocessing.ProcessRaisedException:
        print("trial failed")
"""
    job = lab.run(*GPUGUARD, "run", "--", sys.executable, lab.script(source))
    assert job.status == 0 and "trial done" in job.output and "trial failed" in job.output, job.output


def test_ending_a_job_finds_its_orphan_but_not_the_next_launchs_unregistered_rank(lab):
    source = """
import os, socket, subprocess, time
from lit_gpuguard.link.ownership import JobId
from lit_gpuguard.sentinel import termination
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.system.awake_clock import AwakeClock
from lit_gpuguard.system.procfs import Identity, short_command
job = JobId(f"job-{os.urandom(8).hex()}", Identity.of(os.getpid()))
with job.tagging_programs():
    next_rank = subprocess.Popen(["sleep", "60"])
    orphan = int(subprocess.check_output("sleep 60 >/dev/null & echo $!", shell=True))
while short_command(orphan) != "sleep":
    time.sleep(0.01)
found = termination._started_by_ranks(ProcessTable(job.key, socket.socket(), AwakeClock()))
next_rank.kill()
os.kill(orphan, 9)
assert {process.pid for process in found} == {orphan}, (found, orphan, next_rank.pid)
"""
    job = lab.run(lab.script(source))
    assert job.status == 0, job.output


@pytest.mark.oldest
def test_looking_through_all_objects_keeps_none_of_them_alive(lab):
    code = """
import gc, io, weakref
from lit_gpuguard.rank.outputs import find_instances
gc.disable()
things = [set() for _ in range(5000)]
references, file = list(map(weakref.ref, things)), io.StringIO()
assert file in find_instances(io.StringIO)
del things
assert all(reference() is None for reference in references)
"""
    job = lab.run(lab.script(code))
    assert job.status == 0, job.output


@pytest.mark.oldest
def test_fabrics_ranks_know_their_numbers_before_the_rendezvous(lab):
    lab.assert_healthy(lab.run(PROGRAMS / "fabric_loop.py", "popen", "mark_progress"))


def test_the_fit_after_a_script_has_closed_all_descriptors_is_guarded(lab):
    source = """
import os, faults
from common import QUIET, Base, loader, pl
from lit_gpuguard import HangWatchdog
class Stuck(Base):
    def on_train_end(self): faults.block(self)
for model in (Base(), Stuck()):
    callbacks = [HangWatchdog(hang_timeout=3)]
    pl.Trainer(accelerator="cpu", devices=1, max_epochs=1, callbacks=callbacks, **QUIET).fit(model, loader())
    os.closerange(3, 4096)
    files = [open(f"own{number}", "w") for number in range(20)]
"""
    lab.assert_verdict(lab.run(lab.script(source)), "rank_stalled", [0], "block")
    assert {file.stat().st_size for file in lab.folder.glob("own*")} == {0}


@pytest.mark.gpu(count=2)
@pytest.mark.virtual_gpus
def test_a_cuda_fault_that_the_checks_meet_first_is_still_the_ranks(lab):
    source = """
import os
from common import Base, loader, make_trainer
class Model(Base):
    def on_train_batch_end(self, *_):
        if (self.global_rank, self.global_step) == (1, 8):  # the parameters' checksums are due next
            os.environ["VGPU_ILLEGAL_ACCESS"] = "1:1"
            self.net.weight.data.mul_(1)
make_trainer(start="popen").fit(Model(), loader(160))
"""
    job = lab.run(lab.script(source), env={"TEST_DEVICE": "cuda", "VGPU_KERNEL_US": "8000,2000"})
    assert "illegal memory access" in lab.assert_verdict(job, "rank_exception", [1])["verdict"]["summary"]
    assert "unguarded" not in job.output


@pytest.mark.gpu
def test_choosing_the_current_device_again_sends_no_message(lab):
    source = """
import torch, torch.distributed as dist
from lit_gpuguard.rank.session import session
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sent = []
session.note_device = lambda: sent.append(1)
for _ in range(100):
    torch.cuda.set_device(0)
print(len(sent))
"""
    job = lab.run(*GPUGUARD, "run", "--", sys.executable, lab.script(source))
    assert json.loads(job.output.splitlines()[-1]) == 1


@stock_is_too_old
def test_the_debugging_server_is_not_started_under_a_tight_limit_of_threads(lab):
    source = """
import resource, torch.distributed
from lit_gpuguard.rank import flight_recorder
from lit_gpuguard.system import procfs
resource.setrlimit(resource.RLIMIT_NPROC, (procfs.count_own_threads() // 2,) * 2)
assert flight_recorder.start_server() is None
"""
    assert lab.run(lab.script(source)).status == 0
