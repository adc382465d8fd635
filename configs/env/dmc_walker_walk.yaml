# @package _global_
env: {id: "shimmy:dm_control/walker-walk-v0", action_repeat: 2}
steps: 100_000
planner: {horizon: 3}
model: {taper: 2500}
value: {pessimism: 1}
explore: {warmup: 500, correlation: 0.6}
