"""Cutting a rank off from its peers, so that its collectives raise instead of waiting.

NCCL's communicators are not aborted. The kernels that are queued behind a stuck call would then run on whatever it
has left in its buffers, and the clean-up would save those weights.
"""

from __future__ import annotations

import os
import socket
import struct

from lit_gpuguard.rank import groups, refusal
from lit_gpuguard.system import log, procfs

_TIMEVAL = struct.Struct("ll")
_AS_IT_IS = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
"""With this type, Python does not apply its default timeout to a socket that it is given."""


def disconnect() -> None:
    described = groups.describe().values()
    _shut_down_gloo({int(group.timeout_s or 0) for group in described if group.backend == "gloo"})
    if any(group.backend == "nccl" for group in described):
        refusal.install()
        refusal.objections[:] = [_refuse]


def _shut_down_gloo(timeouts_s: set[int]) -> None:
    """Its calls then fail as they do when a peer has died. No signal wakes them.

    gloo's sockets are known by their receive timeout, which is the group's. Python sets none on its own.
    https://github.com/pytorch/gloo/blob/main/gloo/transport/tcp/pair.cc
    """
    for fd, name in procfs.open_files(os.getpid()).items():
        if name.startswith("socket:"):
            with log.ignoring(OSError), socket.socket(type=_AS_IT_IS, fileno=os.dup(fd)) as connection:
                option = connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL.size)
                seconds, _ = _TIMEVAL.unpack(option)
                if seconds and seconds in timeouts_s:
                    connection.shutdown(socket.SHUT_RDWR)


def _refuse() -> None:
    """A new call could pair with the one that a peer is stuck in, and give both ranks wrong values."""
    raise RuntimeError("NCCL communicator was aborted: gpuguard is ending the job.")
