# @package _global_
defaults:
  - override /value: none

env: {id: Reacher-v5}
steps: 5000
discount: 0.95
planner: {population: 64, iterations: 3}
model: {updates: 4.0}
explore: {bonus: 0.0}
eval: {every: 2000}
