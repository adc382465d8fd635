# @package _global_
env: {id: "shimmy:dm_control/cheetah-run-v0", action_repeat: 2}
steps: 100_000
# The search gains more here than further updates do.
planner: {population: 64, horizon: 3}
model: {taper: 2500}
value: {updates: 1, pessimism: 1}
explore: {warmup: 500, correlation: 0.6}
