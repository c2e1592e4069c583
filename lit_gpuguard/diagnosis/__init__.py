"""From evidence to a verdict, in pure functions: no I/O, no torch, and no other part of this package."""
