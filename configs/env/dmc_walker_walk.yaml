# @package _global_
env: {id: "shimmy:dm_control/walker-walk-v0", action_repeat: 2}
steps: 100_000
