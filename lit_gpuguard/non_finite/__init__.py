"""NaN and infinity in a training.

``watch`` is the default: it notices, with no GPU sync, that a run no longer learns. ``stop`` is for ``on_nan="stop"``:
it checks each step's gradients, and has ``tracer`` find the line.
"""
