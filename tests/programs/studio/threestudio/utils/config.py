"""The shape of threestudio's config module, as far as a plugin meets it."""

import dataclasses
import os
from typing import Optional

from omegaconf import OmegaConf


@dataclasses.dataclass
class ExperimentConfig:
    tag: str = "trial"
    trial_dir: str = ""
    n_gpus: int = 1
    resume: Optional[str] = None
    system: dict = dataclasses.field(default_factory=dict)
    trainer: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.trial_dir = f"outputs/{self.tag}"
        os.makedirs(self.trial_dir, exist_ok=True)


def load_config(file, entries=(), **more):
    merged = OmegaConf.merge(OmegaConf.load(file), OmegaConf.from_cli(list(entries)), more)
    return OmegaConf.structured(ExperimentConfig(**merged))
