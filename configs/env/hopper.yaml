# @package _global_
# A step is 8 ms, so a fall takes dozens: both settings bring its cause closer.
env: {id: Hopper-v5, action_repeat: 2}
value: {horizon: 5}
steps: 100_000
