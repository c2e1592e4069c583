"""The guard for threestudio, with no edit to it. A file in its ``custom/`` folder calls ``install()``."""

__all__ = ["install"]


def install() -> None:
    """Guard this run of ``launch.py``, and accept a ``gpuguard:`` block. Call it before the config is read."""
    from lit_gpuguard.frameworks.threestudio import attach

    attach.install()
