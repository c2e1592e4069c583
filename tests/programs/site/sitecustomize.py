"""Sets constants of the package in every process of a test's job, so that minutes of policy pass in seconds."""

import json
import os


def apply_constants():
    for target, value in json.loads(os.environ.get("TEST_CONSTANTS", "{}")).items():
        from lit_gpuguard.system.patching import after_import

        module, _, name = target.rpartition(".")

        def assign(imported, name=name, value=value):
            getattr(imported, name)
            setattr(imported, name, value)

        after_import(f"lit_gpuguard.{module}", assign)


apply_constants()
os.environ["TEST_SITECUSTOMIZE_RAN_IN"] = str(os.getpid())
if extra := os.environ.get("TEST_STARTUP_FILE"):
    with open(extra) as file:
        exec(compile(file.read(), extra, "exec"), {})
