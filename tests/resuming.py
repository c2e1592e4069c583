"""Starting ``programs/resumable.py``, and what it trains to when nothing disturbs it."""

import json
import re

from harness import PROGRAMS

RESUMABLE = PROGRAMS / "resumable.py"
EACH_STEP = {"frameworks.trainer.recovery.copies._SHARE_OF_TIME": 1e9}
"""The model is so small that 1% of the time would pay for one copy in hundreds of steps."""


def start(lab, launcher=(), device="cpu", constants=EACH_STEP, env=None, **options):
    env = {"TEST_DEVICE": device, "TEST_COPIES_WAIT": "1" if constants is EACH_STEP else ""} | (env or {})
    return lab.start(*launcher, RESUMABLE, json.dumps(options), env=env, constants=constants)


def undisturbed(lab, **options):
    """The weights of stock Lightning, unless that cannot train the variant. It leaves the folder empty."""
    job = start(lab, guard="SafeDDP" if options.get("variant") == "densify" else None, **options).wait()
    weights = lab.weights()
    assert job.status == 0 and weights, job.output
    lab.clear()
    return weights


def first_steps(job):
    """Where each start of the job began."""
    return [int(step) for step in re.findall(r"first step is (\d+)", job.output)]
