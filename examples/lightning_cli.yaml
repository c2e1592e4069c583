# A config names the real classes: lit_gpuguard.lightning, or lit_gpuguard.pytorch_lightning.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
  strategy:
    class_path: lit_gpuguard.lightning.SafeDDP
    init_args:
      barrier_timeout: 10min
      find_unused_parameters: false
  callbacks:
    - class_path: lit_gpuguard.lightning.DeviceGuard
