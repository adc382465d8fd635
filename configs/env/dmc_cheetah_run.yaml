# @package _global_
env: {id: "shimmy:dm_control/cheetah-run-v0", action_repeat: 2}
steps: 100_000
# The search gains more here than further updates do.
planner: {population: 64}
value: {updates: 1}
