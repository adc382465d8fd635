# @package _global_
env: {id: MountainCarContinuous-v0}
steps: 4000
planner: {horizon: 40}
explore: {warmup: 500, correlation: 0.95, bonus: 30.0}
eval: {every: 2000}
