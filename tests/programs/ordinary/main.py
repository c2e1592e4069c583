"""`python main.py NAME` runs one case, in the folder that TEST_LAB names. TEST_DISTURB arms its kill and the guard."""

import os
import sys

import algorithms  # noqa: F401
import behind_tensors  # noqa: F401
import hidden_state  # noqa: F401
import inexact  # noqa: F401
import lightning.pytorch as pl
import reloaded_loaders  # noqa: F401
import several_fits  # noqa: F401
import stock_features  # noqa: F401
import workflows  # noqa: F401
from kit import CASES

if __name__ == "__main__":
    if "TEST_DISTURB" in os.environ:
        from lit_gpuguard.frameworks import plain

        plain.start()  # as `gpuguard run` does
    pl.seed_everything(7)
    CASES[sys.argv.pop(1)]()
