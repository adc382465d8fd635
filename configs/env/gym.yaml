# @package _global_
# Any Gymnasium env, with the defaults that suit its spaces.
env:
  id: null
