"""Reading ``/proc`` cheaply, and with no wall clock. A process that has gone reads as empty."""

from __future__ import annotations

import os
import pwd
import re
import time
from typing import NamedTuple

from lit_gpuguard.system import log, run_names
from lit_gpuguard.system.files import read


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    session: int
    cpu_ticks: int
    children_cpu_ticks: int
    started: int
    """In ticks since boot, so that a jump of the wall clock does not change it."""
    wait_status: int
    flags: int = 0


class Identity(NamedTuple):
    """A process, told apart from any later one with the same pid."""

    pid: int
    started: int

    @classmethod
    def of(cls, pid: int) -> Identity:
        found = stat(pid)
        return cls(pid, found.started if found else -1)

    @property
    def stat(self) -> Stat | None:
        found = stat(self.pid)
        return found if found and found.started == self.started else None

    @property
    def alive(self) -> bool:
        found = self.stat
        return found is not None and found.state not in "ZX"

    @property
    def holds_memory(self) -> bool:
        """The main thread shows as a zombie while another still frees the process's memory."""
        return self.alive or (self.stat is not None and len(numbers_in(f"/proc/{self.pid}/task")) > 1)

    @property
    def age_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started / os.sysconf("SC_CLK_TCK")

    @property
    def session(self) -> int | None:
        found = self.stat
        return found.session if found else None

    def send(self, signum: int) -> None:
        if self.alive:
            with log.ignoring(ProcessLookupError, PermissionError):
                os.kill(self.pid, signum)


def check_is_own() -> None:
    """In a PID namespace that has not mounted its own ``/proc``, each pid there means another process."""
    if link("/proc/self") != str(os.getpid()):
        raise OSError("/proc shows the processes of another PID namespace")


def name_namespaces() -> str:
    """Processes see and read one another only within the same PID and user namespace."""
    return " ".join(link(f"/proc/self/ns/{kind}") for kind in ("pid", "user"))


def is_in_container() -> bool:
    """Whether this PID namespace ends with its first process. Linux gives the machine's own a fixed number."""
    return link("/proc/self/ns/pid") != "pid:[4026531836]"


def is_emulated() -> bool:
    """Whether this is the ``/proc`` of gVisor, which shows no signal handlers, and 0 for every exit status."""
    return "SigCgt:" not in read("/proc/self/status")


def numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError as error:
        log.ignored(error)
        return []


def stat(pid: int, thread: int | None = None) -> Stat | None:
    head, _, tail = read(f"/proc/{pid}/task/{thread}/stat" if thread else f"/proc/{pid}/stat").rpartition(")")
    if len(fields := tail.split()) < 20:
        return None
    user, system, children_user, children_system = map(int, fields[11:15])
    return Stat(
        name=head.partition("(")[2],
        state=fields[0],
        parent=int(fields[1]),
        session=int(fields[3]),
        cpu_ticks=user + system,
        children_cpu_ticks=children_user + children_system,
        started=int(fields[19]),
        wait_status=int(fields[49]) if len(fields) > 49 else 0,
        flags=int(fields[6]),
    )


def command(pid: int) -> str:
    return " ".join(read(f"/proc/{pid}/cmdline").replace("\0", " ").split())


def cgroups(pid: int) -> str:
    return read(f"/proc/{pid}/cgroup")


def environment(pid: int) -> dict[str, str]:
    """A process's environment, as it was when its program started."""
    return {name: value for name, _, value in (e.partition("=") for e in read(f"/proc/{pid}/environ").split("\0"))}


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError as error:
        log.ignored(error)
        return ""


def open_files(pid: int) -> dict[int, str]:
    return {fd: link(f"/proc/{pid}/fd/{fd}") for fd in numbers_in(f"/proc/{pid}/fd")}


def read_open_flags(pid: int, fd: int) -> int:
    found = re.search(r"flags:\s+(\d+)", read(f"/proc/{pid}/fdinfo/{fd}"))
    return int(found[1], 8) if found else os.O_RDONLY


def catches(pid: int, signum: int) -> bool:
    mask = read(f"/proc/{pid}/status").partition("SigCgt:")[2].split()
    return bool(int(mask[0], 16) >> (signum - 1) & 1) if mask else is_emulated()


def children(pid: int) -> list[int]:
    if os.path.exists("/proc/thread-self/children"):  # far cheaper than reading every process of a busy server
        lists = (read(f"/proc/{pid}/task/{thread}/children") for thread in numbers_in(f"/proc/{pid}/task"))
        return [int(child) for listed in lists for child in listed.split()]
    return [other for other in numbers_in("/proc") if (found := stat(other)) and found.parent == pid]


def descendants(pid: int, without: frozenset[int] = frozenset()) -> list[Identity]:
    """``without`` names processes to leave out, together with their own descendants."""
    own = [child for child in children(pid) if child not in without]
    return [found for child in own for found in (Identity.of(child), *descendants(child, without))]


def ancestors(pid: int) -> list[int]:
    """Nearest first."""
    found = stat(pid)
    return [found.parent, *ancestors(found.parent)] if found and found.parent else []


def own_processes() -> list[int]:
    """This user's processes."""
    pids = []
    for pid in numbers_in("/proc"):
        with log.ignoring(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                pids.append(pid)
    return pids


def count_resident_bytes(pid: int) -> int:
    """Without the pages of files, which the kernel can drop."""
    _, resident, of_files, *_ = map(int, read(f"/proc/{pid}/statm").split() or (0, 0, 0))
    return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")


def count_own_threads() -> int:
    return sum(len(numbers_in(f"/proc/{pid}/task")) for pid in own_processes())


class KernelLock(NamedTuple):
    pid: int
    inode: int
    waiting: bool


def locks() -> list[KernelLock]:
    """Every ``flock`` and ``lockf`` lock on this machine, held or waited for."""
    found = []
    for line in read("/proc/locks").splitlines():
        *_, pid, file, _, _ = line.split()
        if (inode := file.rpartition(":")[2]).isdigit():
            found.append(KernelLock(int(pid), int(inode), "->" in line))
    return found


def lock_holder(path: str) -> int | None:
    """The process on this machine that holds a kernel lock on the file."""
    try:
        inode = os.stat(path).st_ino
    except OSError as error:
        log.ignored(error)
        return None
    holders = [lock.pid for lock in locks() if lock.inode == inode and not lock.waiting and lock.pid > 0]
    # Inode numbers repeat across file systems, so a holder that has this very file open comes first.
    return max(holders, key=lambda pid: os.path.realpath(path) in open_files(pid).values(), default=None)


def describe(pid: int | None) -> str:
    try:
        user = pwd.getpwuid(os.stat(f"/proc/{pid}").st_uid).pw_name
    except (OSError, KeyError) as error:
        log.ignored(error)
        return f"process {pid}" if pid else "a process that cannot be seen from here"
    return f"process {pid} of {user} ({short_command(pid or 0)})"


def name_command(pid: int) -> str:
    """The whole command without its secrets, for a process of the user's own."""
    words = read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")
    is_helper = any("from multiprocessing" in word for word in words)
    return "a child of multiprocessing" if is_helper else run_names.shorten(run_names.of_command(words))


def short_command(pid: int) -> str:
    """The program and its script or module. Further arguments are left out, since they may hold secrets."""
    program, *arguments = read(f"/proc/{pid}/cmdline").split("\0")
    name = os.path.basename(program)
    for word in arguments if "python" in name else ():
        if word == "-":  # the program comes on standard input, and its own arguments follow
            return f"{name} -"
        if re.match(r"-[bBdEiIOPqRsSuvx]*c", word):
            return f"{name} -c ..."
        if word and not word.startswith("-"):
            return f"{name} {word}"
    return name
