"""A start-up file that hides all processes but this test's, so that `clean --yes` ends nobody else's."""

import os

from lit_gpuguard.system import procfs


def list_ours(everyone=procfs.own_processes, procfs=procfs, lab=os.environ["TEST_LAB"]):
    return [pid for pid in everyone() if procfs.link(f"/proc/{pid}/cwd") == lab]


procfs.own_processes = list_ours
