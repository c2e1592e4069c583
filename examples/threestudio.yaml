# Add this block to a threestudio config, after `gpuguard install-threestudio`. Every entry is optional.
gpuguard:
  enabled: true
  barrier_timeout: 20min # how long a rank may wait for the others
  hang_timeout: null # the default policy
  prebuild: auto # the extensions that this config's renderer needs
  find_unused_parameters: false
