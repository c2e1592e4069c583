"""Warnings of faults that hang nothing.

A rank measures, with no collective: see ``measurer``. Its sentinel compares the ranks: see ``comparison``.
"""
