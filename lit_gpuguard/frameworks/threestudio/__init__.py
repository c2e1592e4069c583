"""The adapter for threestudio's ``launch.py``."""
