"""What users call: the strategy, the callbacks and the functions. This is the only code that knows Lightning.

The modules that ``import lit_gpuguard`` reaches import the rest only on use, since that needs Linux.
"""
