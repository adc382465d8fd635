# @package _global_
# Any Gymnasium env, with the untuned defaults of config.yaml.
env:
  id: null
