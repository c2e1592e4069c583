"""A rank's side of ``rescue``: copying the training state between steps, and going on from such a copy."""

CHECKPOINT_KEY = "gpuguard"
"""Under it, a rescued checkpoint has each rank's random state and place in its data."""
