"""``claim_gpus``, through the real pynvml."""

import json
import os
import re
import shutil
import signal
import sys
import tempfile

import fake_gpus
import pytest
from fake_gpus import uuid
from harness import GPUGUARD, torchrun, wait_for

import lit_gpuguard

CLAIM = """
import os, sys, time, lit_gpuguard
{before}
print("ready", flush=True)
while os.path.exists("hold"): time.sleep(0.01)
try:
    claimed = lit_gpuguard.claim_gpus({arguments})
except lit_gpuguard.GPUGuardError as error:
    sys.exit(f"refused: {{error}}")
assert ",".join(claimed) == os.environ["CUDA_VISIBLE_DEVICES"]
print("got", ",".join(claimed), "torch" in sys.modules, flush=True)
{after}
"""


def start(lab, flags, arguments, before="", after="time.sleep(999)", **options):
    code = CLAIM.format(arguments=arguments, before=before, after=after)
    return lab.start(sys.executable, "-c", code, constants=fake_gpus.install(lab, flags), **options)


def outcome(job):
    """The indices claimed, or the refusal."""
    wait_for(lambda: job.status is not None or "got " in job.output)
    if "got " not in job.output:
        assert "refused: " in job.output, job.output
        return job.output.partition("refused: ")[2]
    claimed, has_torch = job.output.partition("got ")[2].split()[:2]
    assert has_torch == "False"
    return [int(name[4], 16) for name in claimed.split(",")]


@pytest.mark.parametrize(
    ("flags", "count", "racers", "winners"), [("- - - -", 1, 32, 4), ("d", 1, 2, 1), ("- - - - -", 2, 8, 2)]
)
def test_racers_never_share_a_gpu(lab, flags, count, racers, winners):
    hold = lab.script("", "hold")
    jobs = [start(lab, flags, count) for _ in range(racers)]
    for job in jobs:
        job.wait_for_output("ready")
    hold.unlink()
    won = [claimed for claimed in map(outcome, jobs) if isinstance(claimed, list)]
    assert len(won) == winners and len({gpu for claimed in won for gpu in claimed}) == winners * count


@pytest.mark.parametrize(
    ("flags", "count", "visible", "expected"),
    [
        ("d - -", 2, None, [1, 2]),
        ("d -", 2, None, [0, 1]),
        ("b q u", 1, None, [2]),
        ("c w r", 1, None, [2]),
        ("c dc", 1, None, [1]),
        ("- n - n", 2, None, [1, 3]),
        ("- - - -", 1, "3,2", [2]),
        ("- - b -", 1, f"{uuid(2)},{uuid(3)[:6]}", [3]),
    ],
)
def test_which_gpus_are_picked(lab, flags, count, visible, expected):
    assert outcome(start(lab, flags, count, env={"CUDA_VISIBLE_DEVICES": visible})) == expected


def test_a_refusal_says_who_holds_what_and_keeps_nothing(lab):
    holder = start(lab, "- b bu q -", 1)
    assert outcome(holder) == [0]
    refusal = outcome(start(lab, "- b bu q -", 2))
    assert f"GPU 0 (Stand-in 24GB): claimed by process {holder.pid}" in refusal
    assert "GPU 1 (Stand-in 24GB): in use by process 4194000 (2048 MiB)" in refusal
    assert "GPU 3 (Stand-in 24GB): NVML does not tell" in refusal
    assert outcome(start(lab, "- b bu q -", 1)) == [4]


def test_a_waiter_takes_the_gpu_of_a_killed_job(lab):
    holder = start(lab, "-", 1)
    assert outcome(holder) == [0]
    waiter = start(lab, "-", "1, wait='1min'").wait_for_output("gpuguard: waiting")
    os.kill(holder.pid, signal.SIGKILL)
    assert outcome(waiter) == [0]


def test_a_wait_ends(lab):
    assert "0 of 1 are free" in outcome(start(lab, "b", "1, wait=0.3"))


def test_a_rank_that_reruns_the_script_inherits_and_holds_the_claim(lab):
    child = "import lit_gpuguard, time; print('child', lit_gpuguard.claim_gpus(2), flush=True); time.sleep(999)"
    parent = start(
        lab, "- -", 2, after=f"import subprocess; subprocess.Popen([sys.executable, '-c', {child!r}])"
    ).wait()
    wait_for(lambda: f"child {[uuid(0), uuid(1)]}" in parent.output)
    assert "claimed by" in outcome(start(lab, "- -", 1))


def test_torchruns_ranks_share_one_claim(lab):
    script = lab.script(CLAIM.format(arguments=2, before="", after="time.sleep(999)"))
    job = lab.start(*torchrun(2), script, constants=fake_gpus.install(lab, "- - - -"))
    wait_for(lambda: job.output.count(f"{uuid(0)},{uuid(1)}") == 2, lambda: job.output)
    assert outcome(start(lab, "- - - -", 2)) == [2, 3]


def test_the_tasks_of_one_slurm_step_share_one_claim(lab):
    steps = [{"SLURM_JOB_ID": "7", "SLURM_STEP_ID": step, "SLURM_STEP_NUM_TASKS": "2"} for step in "001"]
    assert [outcome(start(lab, "- - - -", 2, env=step)) for step in steps] == [[0, 1], [0, 1], [2, 3]]


@pytest.mark.root
def test_claims_are_exclusive_between_users(lab, request):
    folder = tempfile.mkdtemp(dir="/tmp")  # the test's own folder is closed to others
    request.addfinalizer(lambda: shutil.rmtree(folder))
    os.chmod(folder, 0o777)
    shutil.copy(lab.script("- -", "two"), f"{folder}/gpus")
    before = (
        "from lit_gpuguard.gpu import claims, claim_locks, nvml\nnvml.list_gpus()\nos.umask(0o077)\n"
        f"claim_locks.FOLDER = '{folder}/claims'\nos.setuid({{}})"
    )
    claims = [
        outcome(start(lab, "- -", 1, before=before.format(user), env={"TEST_GPUS": f"{folder}/gpus"}))
        for user in (65534, 65533, 0)
    ]
    assert claims[:2] == [[0], [1]] and "of nobody" in claims[2]


def test_the_lock_folder_is_not_trusted(lab):
    (lab.folder / "claims").mkdir()
    victim = lab.script("precious", "victim")
    (lab.folder / "claims" / f"{uuid(0)}.lock").symlink_to(victim)
    os.mkfifo(lab.folder / "claims" / f"{uuid(1)}.lock")
    lab.script("\x1b[2Jrubbish", f"claims/{uuid(2)}.lock")
    mode = victim.stat().st_mode
    assert outcome(start(lab, "- - -", 1)) == [2]
    refusal = outcome(start(lab, "- - -", 1))
    assert refusal.count("cannot be used") == 2 and "rubbish" not in refusal
    assert (victim.read_text(), victim.stat().st_mode) == ("precious", mode)


def test_a_lock_folder_that_is_a_link_is_refused(lab):
    (lab.folder / "claims").symlink_to(lab.folder)
    assert "not a link" in outcome(start(lab, "-", 1))


def test_too_late_too_many_and_a_hung_driver(lab):
    started = "sys.modules['torch.cuda'] = type(sys)('cuda'); sys.modules['torch.cuda'].is_initialized = lambda: True"
    assert "CUDA has started" in outcome(start(lab, "-", 1, before=started))
    assert "only 1 of 1 are visible" in outcome(start(lab, "-", "2, wait='off'"))
    impatient = "from lit_gpuguard.gpu import nvml; nvml.ANSWER_WITHIN_S = 1"
    assert "no answer" in outcome(start(lab, "h", 1, before=impatient))


@pytest.mark.parametrize("arguments", [(0,), (True,), ("2",), (1, -1), (1, "soon")])
def test_bad_arguments(arguments):
    with pytest.raises(lit_gpuguard.SettingError):
        lit_gpuguard.claim_gpus(*arguments)


def test_run_claims_for_its_command(lab):
    constants = fake_gpus.install(lab, "b - -")
    command = ["sh", "-c", "echo visible $CUDA_VISIBLE_DEVICES; sleep 999"]
    job = lab.start(*GPUGUARD, "run", "--gpus=2", "--wait=5", "--", *command, constants=constants)
    job.wait_for_output(f"visible {uuid(1)},{uuid(2)}")
    assert "0 of 3 are free" in outcome(start(lab, "b - -", 1))


@pytest.mark.parametrize(
    "launch",
    [
        "import subprocess; subprocess.Popen(['sh', 'worker.sh'], start_new_session=True)",
        "os.system('nohup sh worker.sh &')",
        "import subprocess; subprocess.Popen(['sh', 'worker.sh']); os.kill(os.getpid(), 9)",
    ],
    ids=["subprocess", "system", "killed"],
)
def test_a_worker_keeps_the_claim_of_a_launcher_that_has_gone(lab, launch):
    lab.script("while [ ! -e done ]; do sleep 0.1; done", "worker.sh")
    assert outcome(start(lab, "-", 1, after=launch).wait()) == [0]
    assert "claimed by process" in outcome(start(lab, "-", 1))
    lab.script("", "done")
    assert outcome(start(lab, "-", "1, wait=60")) == [0]


CONTENDER = """
log = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
os.write(log, f"take {os.environ['GPUGUARD_NAME']} {','.join(claimed)}\\n".encode())
while not os.path.exists("release " + os.environ["GPUGUARD_NAME"]): time.sleep(0.01)
"""


def queue_up(lab, flags, count, name, **env):
    job = start(lab, flags, f"{count}, wait='off'", after=CONTENDER, env={"GPUGUARD_NAME": name, **env})
    wait_for(lambda: "waiting" in job.output or "got " in job.output, lambda: job.output)
    return job


def read_log(lab):
    return [line.split()[1:] for line in (lab.folder / "log").read_text().splitlines()]


def test_sixteen_contenders_are_served_in_order_and_never_share_a_gpu(lab):
    jobs = {str(number): queue_up(lab, "- - -", 1 + (number % 3 == 2), str(number)) for number in range(16)}
    assert "number 14 in line" in jobs["15"].output and "the run `0`" in jobs["15"].output, jobs["15"].output
    for name in ("4", "5", "11"):
        os.kill(jobs.pop(name).pid, signal.SIGKILL)
    order = list(jobs)
    for index, name in enumerate(order):
        wait_for(lambda name=name: name in dict(read_log(lab)))
        held = [gpu for holder, gpus in read_log(lab) if holder in order[index:] for gpu in gpus.split(",")]
        assert len(held) == len(set(held))
        os.kill(jobs[name].pid, signal.SIGKILL) if index % 2 else (lab.folder / f"release {name}").touch()
        jobs[name].wait()
    assert [name for name, _ in read_log(lab)] == order


def test_a_waiter_that_is_suspended_or_wants_other_gpus_blocks_nobody(lab):
    queue_up(lab, "- - -", 1, "holder", CUDA_VISIBLE_DEVICES="0")
    large = queue_up(lab, "- - -", 2, "large", CUDA_VISIBLE_DEVICES="0,1")
    assert outcome(queue_up(lab, "- - -", 1, "elsewhere", CUDA_VISIBLE_DEVICES="2")) == [2]
    small = queue_up(lab, "- - -", 1, "small")
    assert "kept for `large`" in small.output and "got" not in small.output
    shown = lab.run(*GPUGUARD, "status", constants=fake_gpus.install(lab, "- - -")).output
    assert re.search(r"(?m)^0 .* holder .* large \(2 GPUs\); small \(1 GPU\)$", shown), shown
    os.kill(large.pid, signal.SIGSTOP)
    assert outcome(small) == [1]


def test_a_waiter_that_can_never_be_served_blocks_nobody(lab):
    queue_up(lab, "- q", 2, "hopeless")
    assert outcome(start(lab, "- q", 1)) == [0]


def test_the_environment_of_a_job_that_is_over_claims_nothing(lab):
    keep = "import json; json.dump(dict(os.environ), open('env', 'w'))"
    start(lab, "-", 1, after=keep).wait()
    assert outcome(start(lab, "-", 1)) == [0]
    assert "claimed by" in outcome(start(lab, "-", 1, env=json.loads((lab.folder / "env").read_text())))
