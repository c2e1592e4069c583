"""What users call: the strategy, the callbacks and the functions.

``import lit_gpuguard`` reaches these modules, so they import the rest of the package only on use. The rest needs Linux.
"""
