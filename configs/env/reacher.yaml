# @package _global_
env: {id: Reacher-v5}
steps: 5000
