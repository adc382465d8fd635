# @package _global_
env: {id: InvertedPendulum-v5}
steps: 3000
