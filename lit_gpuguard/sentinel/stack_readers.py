"""Stacks of a process that cannot answer: it is stopped, holds the GIL, has crashed, or never registered."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sysconfig
from typing import Any

from lit_gpuguard.diagnosis.evidence import Frame, Thread
from lit_gpuguard.diagnosis.signatures import CRASHES
from lit_gpuguard.system import log
from lit_gpuguard.system.files import source_line

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_NATIVE_WITHIN_S = 30.0
"""Reading the symbols of torch's libraries takes a second of CPU, for which it competes with the spinning ranks."""
_CUDA_FUNCTION = re.compile(r"cu(da)?[A-Z]")
_THREAD = re.compile(r"^((?:Current thread|Thread) 0x\w+).*:$", re.MULTILINE)


def read_with_py_spy(pid: int) -> list[Thread]:
    """Read a process's stacks without pausing it. There are none if py-spy is missing or may not read the process."""
    if listed := _run_py_spy(pid, "--nonblocking", timeout_s=2):
        main = next((thread for thread in listed if thread["thread_name"] == "MainThread"), listed[-1])
        return [
            Thread(
                thread["thread_name"] or f"thread {thread['thread_id']}",
                tuple(_frame(frame["filename"], frame["line"], frame["name"]) for frame in thread["frames"]),
                main=thread is main,
                native_id=thread["os_thread_id"],
            )
            for thread in listed
        ]
    return []


def find_gil_holder(pid: int) -> int | None:
    threads = _run_py_spy(pid, "--nonblocking", timeout_s=2)
    return next((thread["os_thread_id"] for thread in threads if thread["owns_gil"]), None)


def is_inside_cuda(pid: int, thread_id: int | None) -> bool:
    """Whether the thread's native stack shows CUDA's driver or runtime. Reading it pauses the process for a moment."""
    threads = [
        thread
        for thread in _run_py_spy(pid, "--native", timeout_s=_NATIVE_WITHIN_S)
        if thread["os_thread_id"] == thread_id
    ]
    frames = [frame for thread in threads for frame in thread["frames"] if frame["module"]]
    return any(_CUDA_FUNCTION.match(frame["name"]) or "libcuda.so" in frame["module"] for frame in frames)


def _run_py_spy(pid: int, option: str, timeout_s: float) -> list[dict[str, Any]]:
    program = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if program is None:
        return []
    command = [program, "dump", option, "--json", "--pid", str(pid)]
    for _ in range(2):  # a stack can change while it is read
        try:
            return json.loads(subprocess.run(command, capture_output=True, timeout=timeout_s, check=True).stdout)
        except (subprocess.CalledProcessError, ValueError) as error:
            log.ignored(error)
            continue
        except (OSError, subprocess.TimeoutExpired) as error:
            log.ignored(error)
            break
    return []


def crash_signal(faulthandler_text: str) -> str | None:
    said = faulthandler_text.lower()
    return next((name for words, name in CRASHES.items() if f"fatal python error: {words}" in said), None)


def parse_faulthandler(text: str) -> list[Thread]:
    """The thread that crashed or took the signal counts as the main one; failing that, the oldest does."""
    parts = _THREAD.split(text)[1:]
    threads = [
        Thread(name, tuple(_frame(_unescape(file), int(line), _unescape(f)) for file, line, f in _FRAME.findall(body)))
        for name, body in zip(parts[::2], parts[1::2])
    ]
    main = next((t for t in threads if t.name.startswith("Current") and t.frames), threads[-1] if threads else None)
    return [thread._replace(main=thread is main) for thread in threads]


def _frame(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function, source_line(file, line))


def _unescape(text: str) -> str:
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda m: chr(int(m[1] or m[2] or m[3], 16)), text)
