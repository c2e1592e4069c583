"""The adapter for Lightning's Trainer. Start with ``patches``, which has every patch of its loops."""
