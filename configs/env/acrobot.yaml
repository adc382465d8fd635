# @package _global_
env: {id: Acrobot-v1}
steps: 5000
planner: {horizon: 20}
eval: {every: 2000}
