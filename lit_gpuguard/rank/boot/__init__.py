"""The folder that goes on ``PYTHONPATH``. Any other file here could hide a module of the user."""
