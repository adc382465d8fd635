# @package _global_
# A step is 8 ms, so a fall takes dozens: the repeat and the value's horizon bring its cause closer.
env: {id: Hopper-v5, action_repeat: 2}
value: {horizon: 5, pessimism: 1}
steps: 100_000
planner: {horizon: 3}
model: {taper: 2500}
explore: {warmup: 500, correlation: 0.6}
