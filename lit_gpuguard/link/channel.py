"""Messages over a Unix socket, one JSON line each.

Addresses are abstract: they need no folder, vanish with their process, and only one process can bind each.
Any user can connect to one, so both ends check who the other is.
"""

from __future__ import annotations

import json
import os
import re
import select
import socket
import struct
import threading
from collections.abc import Sequence

from lit_gpuguard.link import messages
from lit_gpuguard.system import codec, log
from lit_gpuguard.system.descriptors import move_aside
from lit_gpuguard.system.files import read

_SEND_TIMEOUT_S = 5
_SEND_BUFFER_BYTES = 1 << 20
"""A rank should not have to wait for a sentinel that is slow to start. The kernel may grant less."""


class Channel:
    """One end of a connection between two processes of the same user."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.fds: list[int] = []
        """The descriptors that the other end has passed."""
        self._partial_line = bytearray()
        self._sending = threading.RLock()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        self.peer_pid, uid, _ = struct.unpack("iII", credentials)
        if uid != os.geteuid():
            connection.close()
            raise PermissionError(f"the other end belongs to user {uid}")
        connection.settimeout(_SEND_TIMEOUT_S)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)

    def send(self, message: object, fds: Sequence[int] = ()) -> bool:
        """Return whether the other end is still there."""
        line = json.dumps([type(message).__name__, codec.encode(message)]).encode() + b"\n"
        try:
            with self._sending:
                sent = socket.send_fds(self.socket, [line[:1]], fds) if fds else 0
                self.socket.sendall(line[sent:], socket.MSG_NOSIGNAL)
        except OSError as error:
            log.ignored(error)
            self.hang_up()  # half a line may have gone out
            return False
        return True

    def receive(self) -> list[object] | None:
        """Read once from a socket that is ready. ``None`` if the other end has gone."""
        data = b""
        with log.ignoring(OSError):
            data, fds, _, _ = socket.recv_fds(self.socket, 1 << 18, 8)
        if not data:
            return None
        self.fds += fds
        self._partial_line += data
        if b"\n" not in data:
            return []
        *lines, self._partial_line = self._partial_line.split(b"\n")
        return [codec.decode(getattr(messages, kind), fields) for kind, fields in map(json.loads, lines)]

    def has_data(self, timeout_s: float = 0.0, wake_fd: int | None = None) -> bool:
        """The wait also ends once ``wake_fd`` can be read."""
        incoming = select.poll()
        for fd in filter(None, (self.socket.fileno(), wake_fd)):
            incoming.register(fd, select.POLLIN)
        return any(fd != wake_fd for fd, _ in incoming.poll(timeout_s * 1000))

    def first_message(self, timeout_s: float) -> object:
        """Wait for one message. ``None`` if the other end has gone, or says nothing in time."""
        self.socket.settimeout(timeout_s)
        received = self.receive()
        while received == []:
            received = self.receive()
        return received[0] if received else None

    def hang_up(self) -> None:
        """End the conversation, also for a thread that is reading."""
        with log.ignoring(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


def listen(key: str) -> socket.socket | None:
    """Listen at a key. ``None`` if another process listens already."""
    listener = _new_socket()
    try:
        listener.bind(_address(key))
    except OSError as error:
        log.ignored(error)
        listener.close()
        return None
    listener.listen(1024)
    return listener


def connect(key: str) -> Channel | None:
    """Connect to a key. ``None`` if no process of this user listens."""
    connection = _new_socket()
    connection.settimeout(_SEND_TIMEOUT_S)
    try:
        connection.connect(_address(key))
        return Channel(connection)
    except OSError as error:
        log.ignored(error)
        connection.close()
        return None


def running_jobs() -> list[str]:
    """The keys at which this user's sentinels listen."""
    return sorted(set(re.findall(rf"@gpuguard/{os.geteuid()}/(job-\w+)$", read("/proc/net/unix"), re.MULTILINE)))


def has_neighbour(key: str) -> bool:
    """Whether ranks of the same job on this machine have another sentinel, in other namespaces."""
    job, _, namespaces = key.partition("_")
    return bool(namespaces) and any(other != key and other.startswith(f"{job}_") for other in running_jobs())


def _address(key: str) -> str:
    return f"\0gpuguard/{os.geteuid()}/{key}"


def _new_socket() -> socket.socket:
    return socket.socket(fileno=move_aside(socket.socket(socket.AF_UNIX).detach()))
