# @package _global_
env: {id: "shimmy:dm_control/cartpole-swingup-v0", action_repeat: 2}
steps: 50_000
