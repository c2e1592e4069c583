"""The Trainer's side of ``lit_gpuguard.recovery``: where its state lies, and when it is copied and put back.

A resumed fit starts as a fresh one does, up to the start of training. Its objects are then the same as they were at
that point of the run that failed, and the copy's changes are laid over them. Start with ``fit``.
"""

CHECKPOINT_KEY = "gpuguard"
"""A rescued checkpoint has its format under this key."""
