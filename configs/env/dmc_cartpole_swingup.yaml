# @package _global_
env: {id: "shimmy:dm_control/cartpole-swingup-v0", action_repeat: 2}
steps: 50_000
model: {hidden: [64, 64], taper: 2500}
value: {hidden: [64, 64], pessimism: 1}
explore: {bonus: 1.0}
planner: {horizon: 10}
