"""Plants an exception in one function of the guard after another, and trains each time.

``failing_guard.py GUARD`` covers each place where the program's thread enters the guard's code, and with ``all`` every
function below too. It prints each one that the training did not outlive with the same weights.
"""

import os
import sys
from pathlib import Path

import lightning.pytorch as pl
from common import QUIET, Base, loader, say

import lit_gpuguard

PACKAGE = os.path.dirname(lit_gpuguard.__file__) + "/"
GUARD = sys.argv[1]
BOUNDARY = ("system/boundary.py", "system/patching.py")


class Model(Base):
    def training_step(self, batch, index):
        self.log("loss", 1.0, sync_dist=True)
        with lit_gpuguard.expect_slow("meshing"):
            return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("error", 1.0, sync_dist=True)


def name_of(frame):
    code = frame.f_code
    return f"{code.co_filename.removeprefix(PACKAGE)}:{code.co_firstlineno}:{code.co_name}"


def is_guards(frame):
    return (
        frame is not None
        and frame.f_code.co_filename.startswith(PACKAGE)
        and not frame.f_code.co_filename.endswith(BOUNDARY)
    )


def record(frame, event, argument):
    """Lightning calls a hook, and the hook calls the guard's logic. A hook that is a single call cannot fail itself."""
    if not is_guards(frame) or frame.f_back is None:
        return
    callers, caller = 0, frame.f_back
    while caller is not None and caller.f_code.co_filename.startswith(PACKAGE):
        passes_on = caller.f_code.co_filename.endswith(("trainer/patches.py", "recovery/fit.py", "rank/call.py"))
        callers, caller = callers + (is_guards(caller) and not passes_on), caller.f_back
    is_inside_boundary = frame.f_back.f_code.co_filename.endswith(BOUNDARY[0])
    if (is_inside_boundary and callers <= 1) or "all" in sys.argv:
        with open("entered", "a") as file:
            file.write(name_of(frame) + "\n")


def plant(name):
    def trace(frame, event, argument):
        if is_guards(frame) and name_of(frame) == name:
            del frame  # or the guard would take this for one of the program's signal handlers
            raise ZeroDivisionError(name)

    return trace


def train(trace):
    """In a child, so that each training meets a guard that has not failed before."""
    for file in Path().glob("weights*"):
        file.unlink()
    if pid := os.fork():
        status = os.waitpid(pid, 0)[1]
        return status, [file.read_text() for file in sorted(Path().glob("weights*"))]
    strategy = (lit_gpuguard.SafeDDP if GUARD == "SafeDDP" else pl.strategies.DDPStrategy)(start_method="fork")
    callbacks = [pl.callbacks.ModelCheckpoint()] + [lit_gpuguard.HangWatchdog()] * (GUARD == "HangWatchdog")
    options = QUIET | {"enable_checkpointing": True, "callbacks": callbacks}
    trainer = pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, strategy=strategy, **options)
    sys.settrace(trace)
    trainer.fit(Model(), loader(32), loader(8))
    sys.exit()


expected = train(record)
names = sorted(set(Path("entered").read_text().split()))
for name in names:
    if train(plant(name)) != expected:
        say(f"harmed by {name}")
say(f"tried {len(names)} places")
