# @package _global_
env: {id: Hopper-v5}
steps: 100_000
