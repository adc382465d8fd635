# @package _global_
env: {id: MountainCarContinuous-v0}
steps: 4000
