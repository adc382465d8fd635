# @package _global_
value: {learned: false}
discount: 1.0  # the horizon alone keeps returns finite
