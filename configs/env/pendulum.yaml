# @package _global_
defaults:
  - override /value: none

env: {id: Pendulum-v1}
steps: 1000
model: {members: 2, hidden: [32, 32], updates: 16.0, batch_size: 32}
explore: {warmup: 50, bonus: 10.0}
eval: {every: 200, episodes: 20}
