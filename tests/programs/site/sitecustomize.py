"""Sets constants of the package in every process of a test's job, so that minutes of policy pass in seconds."""

import atexit
import contextlib
import gc
import json
import os
import sys


def apply_constants():
    for target, value in json.loads(os.environ.get("TEST_CONSTANTS", "{}")).items():
        from lit_gpuguard.system.patching import after_import

        module, _, name = target.rpartition(".")

        def assign(imported, name=name, value=value):
            if not hasattr(imported, name):
                raise SystemExit(f"{imported.__name__} has no {name}")  # the guard would absorb an exception
            setattr(imported, name, value)

        after_import(f"lit_gpuguard.{module}", assign)
    if os.environ.get("TEST_COPIES_WAIT"):
        make_copies_wait_for_disk()


def make_copies_wait_for_disk():
    """A copy is skipped while its slot goes to disk, so the step of a rescue would depend on the disk's speed."""
    from lit_gpuguard.system.patching import after_import

    def patch(slots):
        reserve = slots.Slot.reserve
        slots.Slot.reserve = lambda slot, wait: reserve(slot, wait=True)

    after_import("lit_gpuguard.recovery.slots", patch)


def note_sentinel():
    """Lets a test of a healthy run check that the guard was on."""
    with open("/proc/self/cmdline") as command:
        if "lit_gpuguard.sentinel.main" in command.read() and "TEST_LAB" in os.environ:
            with contextlib.suppress(OSError):
                open(os.path.join(os.environ["TEST_LAB"], ".had-sentinel"), "w").close()


def import_without_collecting():
    """The libraries' objects live for ever. Collecting among them is a third of a cold start, and most of an exit."""
    from lit_gpuguard.system.patching import around_import

    def execute_and_freeze(execute, module):
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            execute()
        finally:
            gc.freeze()
            if was_enabled:
                gc.enable()

    for library in ("torch", "torch._dynamo", "lightning", "pytorch_lightning"):
        around_import(library, execute_and_freeze)
    atexit.register(lambda: "triton" in sys.modules and gc.unfreeze())  # or it prints a list of leaks


def hide_transformers_from_torchmetrics():
    """One recipe needs it installed, and torchmetrics would then import it in every job: a third of a cold start."""
    from lit_gpuguard.system.patching import after_import

    after_import(
        "torchmetrics.utilities.imports", lambda found: setattr(found, "_TRANSFORMERS_GREATER_EQUAL_4_4", False)
    )


if __name__ == "sitecustomize" and "TEST_PLAIN_IMPORTS" not in os.environ:
    import_without_collecting()
    hide_transformers_from_torchmetrics()
apply_constants()
note_sentinel()
os.environ["TEST_SITECUSTOMIZE_RAN_IN"] = str(os.getpid())
if extra := os.environ.get("TEST_STARTUP_FILE"):
    with open(extra) as file:
        exec(compile(file.read(), extra, "exec"), {})
