"""Keeping DDP's replicas equal when parameters change, as they do in densification and fine-tuning.

``follower`` notices a change, ``agreement`` finds out whether all ranks have made it, and ``reducer`` then gives DDP
the new parameters. ``together`` is ``same_on_all_ranks``, which helps the ranks to make the same change.
"""
