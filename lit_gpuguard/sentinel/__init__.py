"""The process that runs beside a node's ranks: it keeps the clocks, gathers evidence, and ends the job.

A thread could not do this, since it freezes with the GIL and dies with its rank.
"""
