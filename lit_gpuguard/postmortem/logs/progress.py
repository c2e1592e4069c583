"""How far a run came, from its banners, epoch numbers and step counters."""

from __future__ import annotations

import re
from typing import NamedTuple


class Stage(NamedTuple):
    sign: str
    name: str
    usual_stall: str
    """With several ranks."""


USUAL_MISMATCHES = "a collective that only some ranks call, uneven numbers of batches, or a stuck loader worker"
STAGES = (
    Stage("", "the start", "a stale build lock, or a download"),
    Stage("setting up pytorch plugin", "the build of an extension", "a stale build lock, unless a compiler still runs"),
    Stage("gpu available:", "the Trainer's creation", "a stale build lock, or a script that never calls fit"),
    Stage(", member: ", "the rendezvous", "a rank that never starts, a taken port, or SLURM's task count"),
    Stage("processes registered", "the first collective", "a broken peer-to-peer path, or a slow setup()"),
    Stage("cuda_visible_devices: [", "the model's setup", "a broken peer-to-peer path, or one rank in on_fit_start"),
    Stage(
        "trainable params", "on_fit_start", "one rank that waits for a lock or a child process while the others wait"
    ),
    Stage("sanity checking", "the sanity check", "a stale build lock, a stuck loader worker, or sync_dist on one rank"),
    Stage("training: ", "training", USUAL_MISMATCHES),
    Stage("`trainer.fit` stopped", "the end of fit", "a collective or a checkpoint that only rank 0 calls"),
    Stage("testing dataloader", "testing", "a metric that only some ranks compute, or a long export"),
)
_INDEX = {stage.name: index for index, stage in enumerate(STAGES)}
BUILD, RENDEZVOUS = _INDEX["the build of an extension"], _INDEX["the rendezvous"]
FIRST_COLLECTIVE, MODEL_SETUP = _INDEX["the first collective"], _INDEX["the model's setup"]
TRAINING, END_OF_FIT = _INDEX["training"], _INDEX["the end of fit"]

_OTHER_ENDS = ("'train_runtime'", "training complete", "training finished", "finished training")
"""How programs without Lightning say that training is over."""
_EPOCH = re.compile(r"epoch:? \[?(\d{1,9})(?:[:,/\]]| \|| step| loss)")
_LOSS = re.compile(r"loss[\w/]{0,20}['\"]?[=: ] *(?:(nan|-?inf)\b|-?\d)", re.IGNORECASE)
_STEP = re.compile(r"\| *(\d{1,9})/\d+ \[|: (\d{1,9})it \[|\b(?:step|iter|iteration|batch)[ :=\[]+(\d{1,9})\b(?!\.\d)")
_TAIL = 2000
_LEAD_STEPS = 16
"""How many steps the other ranks may still take once one has failed, as while they accumulate gradients."""


class Progress(NamedTuple):
    stage: int = 0
    """An index into ``STAGES``."""
    epoch: int = -1
    step: int = 0
    """The counter that was printed last. It may start again with each epoch."""

    def after(self, lowered: str) -> Progress:
        """The progress once this text has been printed too."""
        stage, epoch, step = self
        tail = lowered[-_TAIL:]
        if epochs := _EPOCH.findall(tail):
            stage, epoch = max(stage, TRAINING), max(epoch, int(epochs[-1]))
        if steps := _STEP.findall(tail):
            step = int("".join(steps[-1]))
        if any(words in tail for words in _OTHER_ENDS):
            stage = max(stage, END_OF_FIT)
        reached = (index for index in range(len(STAGES) - 1, stage, -1) if STAGES[index].sign in lowered)
        return Progress(next(reached, stage), epoch, step)

    def is_past(self, earlier: Progress) -> bool:
        return self.stage > earlier.stage or self.epoch > earlier.epoch or abs(self.step - earlier.step) > _LEAD_STEPS

    def is_far_past(self, earlier: Progress) -> bool:
        """Whether it is further than rank 0 can come alone. That rank can still begin one more epoch."""
        return self.epoch > earlier.epoch + 1 or earlier.stage < END_OF_FIT <= self.stage


def follow_loss(nan_since: int | None, text: str) -> int | None:
    """The step since which each line that has a loss has had a NaN, once this text has been printed too."""
    lines = text.split("\n")
    since = None
    for line in reversed(lines if _LOSS.search(text[-_TAIL * 32 :]) else ()):
        if values := _LOSS.findall(line[-_TAIL:]):
            if not any(values):
                break
            since = line
    else:
        if nan_since is not None:
            return nan_since
    return Progress().after(since.lower()).step if since else None
