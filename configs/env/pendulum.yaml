# @package _global_
defaults:
  - override /value: none

env: {id: Pendulum-v1}
steps: 1000
planner: {horizon: 20, population: 64, iterations: 3}
model: {updates: 4.0}
explore: {warmup: 100}
eval: {every: 200, episodes: 20}
