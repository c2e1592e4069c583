"""GPUs for the real pynvml to find, through a stand-in for NVIDIA's library."""

import subprocess

from harness import PROGRAMS


def install(lab, flags):
    """``flags`` has a word for each GPU, as ``programs/nvml.c`` explains; ``-`` is a plain free one."""
    library = lab.folder / "driver" / "libnvidia-ml.so.1"
    if not library.exists():
        library.parent.mkdir()
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, PROGRAMS / "nvml.c"], check=True)
    lab.script(flags, "gpus.new").rename(lab.folder / "gpus")
    lab.environment |= {"LD_LIBRARY_PATH": str(library.parent), "TEST_GPUS": str(lab.folder / "gpus")}
    return {"gpu.claim_locks.FOLDER": str(lab.folder / "claims")}


def uuid(index):
    return f"GPU-{index:x}0ab"
