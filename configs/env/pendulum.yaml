# @package _global_
defaults:
  - override /value: none

env: {id: Pendulum-v1}
steps: 1000
planner: {iterations: 3}
model: {members: 2, hidden: [32, 32], updates: 4.0}
explore: {warmup: 100, bonus: 30.0}
eval: {every: 200, episodes: 20}
