"""GPUs and their transport: NVML, claims, NCCL presets and the probe."""
