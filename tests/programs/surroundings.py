"""Changes the world of every process of a job, as TEST_SURROUNDINGS says. Read at start-up."""

import ctypes
import errno
import itertools
import os
import platform
import struct
import time


def no_ptrace():
    """A seccomp filter that refuses ptrace and process_vm_readv, as a strict container does."""
    ptrace, read_memory = {"x86_64": (101, 310), "aarch64": (117, 270)}[platform.machine()]
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 2, 0, ptrace),
        (jump_if_equal, 1, 0, read_memory),
        (answer, 0, 0, 0x7FFF0000),
        (answer, 0, 0, 0x50000 | errno.EACCES),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, no_new_privileges, set_seccomp = ctypes.CDLL(None), 38, 22
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


def jumping_clock():
    """Each reading is a day ahead or a day behind."""
    real, offsets = time.time, itertools.cycle([86400, -86400, 0])
    time.time = lambda: real() + next(offsets)
    time.time_ns = lambda: int(time.time() * 1e9)


globals()[os.environ["TEST_SURROUNDINGS"]]()
