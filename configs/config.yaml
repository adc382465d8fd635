# Every key and its default; docs/config.md explains them. The env preset comes last, so it wins.
# `auto` is settled from the env's spaces: see rlloop/config/recipes.py.
defaults:
  - _self_
  - planner: cem
  - value: auto
  - env: pendulum
  - override hydra/job_logging: none

seed: 0
steps: 10_000
num_envs: 1
device: auto
backend: auto
threads: 1
discount: auto
terminal_reward: 0.0
forfeit: true
reward: null
termination: null
move_cost: 0.0
dataset: null
resume: null

env:
  id: null
  kwargs: {}
  wrappers: []
  action_repeat: 1
  parallel: false
  pixels: null
  action_low: null
  action_high: null
  action_levels: null

signals:
  outputs: []
  setpoints: []
  disturbances: []
  prices: []
  actions: []
  time: null
  reward: null
  episode: null
  terminated: null
  tag: null
  value: null
  ranges: {}
  periods: {}
  max_missing: 5
  weights: null
  bands: null

limits:
  low: null
  high: null
  function: null
  move: null
  dwell: null
  priority: null
  risk: 0.05

planner:
  horizon: auto
  population: auto
  iterations: auto
  knots: auto
  solver_iterations: auto
  moves: auto
  linearisations: auto
  setpoint_rate: auto
  deadline_ms: null

model:
  network: null
  physics: null
  kwargs: {}
  history: auto
  linear: auto
  method: auto
  observer_speed: auto
  resolution: auto
  code: auto
  members: auto
  hidden: auto
  particles: 1
  sample_noise: auto
  updates: 2.0
  taper: auto
  batch_size: 128
  learning_rate: auto
  weight_decay: 0.01

value:
  kind: auto
  hidden: auto
  proposals: 8
  horizon: auto
  candidates: 4
  imagined: auto
  nudge: auto
  imitation: auto
  restraint: auto
  pessimism: auto
  updates: auto
  batch_size: 128
  learning_rate: auto

learn:
  every: 50

explore:
  warmup: auto
  episodes: auto
  correlation: auto
  reach: auto
  bonus: auto
  noise: auto
  policy: null

offline:
  updates: auto
  holdout: auto
  penalty: auto

buffer:
  capacity: 1_000_000
  device: ${device}

eval:
  every: auto
  episodes: 10
  max_steps: null
  seed: 1000

checkpoint:
  every: 1000
  replay: true

hydra:
  output_subdir: null  # Hydra would rewrite it before we could refuse a folder that holds another run
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweep_${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${rlloop_folder:${hydra.job.override_dirname}}
  job:
    name: rlloop
    chdir: false
