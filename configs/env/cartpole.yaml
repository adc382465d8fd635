# @package _global_
env: {id: CartPole-v1}
steps: 3000
planner: {iterations: 1}
model: {members: 2, hidden: [32, 32], updates: 1.0}
value: {hidden: [32, 32], learning_rate: 6e-3}
eval: {every: 2000}
