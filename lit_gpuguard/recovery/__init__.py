"""What a rank and its sentinel share to keep a training's state. ``plugin.rescue`` is the rank's side.

Nothing here imports torch, so the checkpoint can be written when no rank is left.
"""

RESCUE_FILE = "rescue.ckpt"
