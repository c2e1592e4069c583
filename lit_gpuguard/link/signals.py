"""The signals that a sentinel sends, only once it has decided to end the job.

They are real-time signals, because SLURM's requeueing and many scripts use SIGUSR1 and SIGUSR2.
"""

DUMP_SIGNAL = 41
"""Write all stacks, and stand still. This can crash a process whose other threads are running."""

PARK_SIGNAL = 40
"""Stand still for good."""

RELEASE_GIL_SIGNAL = 43
"""Give up the GIL, so that the guard's thread can answer. It is only for a thread that will never run on."""

INTERRUPT_SIGNAL = 44
"""Raise an exception in the main thread. A rank sends it to itself, when its sentinel says so."""

EXIT_SIGNAL = 42
"""Exit at once. It stands in for SIGKILL where the process is the first of its container."""
