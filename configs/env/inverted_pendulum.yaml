# @package _global_
env: {id: InvertedPendulum-v5}
steps: 3000
eval: {every: 2000}
