"""Run it with ``python examples/lightning_cli.py fit --config examples/lightning_cli.yaml``."""

from lightning.pytorch.cli import LightningCLI
from minimal import Sphere

if __name__ == "__main__":
    LightningCLI(Sphere)
