# Every key and its default; docs/config.md explains them. The env preset comes last, so it wins.
# `auto` is settled from the env's spaces, and plants and pictures have their own defaults: see rlloop/config/recipes.py.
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
precision: auto
threads: 1
discount: 0.99
terminal_reward: 0.0
forfeit: true
reward: null
termination: null
move_cost: 0.0
dataset: null
start_from: null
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
  cost: null
  risk: 0.05

planner:
  horizon: auto
  population: 32
  iterations: 2
  offsets: true
  knots: 0
  solver_iterations: 0
  moves: 12
  linearisations: 0
  setpoint_rate: null
  deadline_ms: null

model:
  network: null
  physics: null
  loss: null
  kwargs: {}
  history: auto
  linear: auto
  method: least_squares
  observer_speed: 1.0
  resolution: auto
  code: 16
  members: auto
  hidden: auto
  particles: 1
  sample_noise: null
  updates: 2.0
  taper: auto
  batch_size: 128
  learning_rate: 0.004
  weight_decay: 0.01

value:
  learner: null
  hidden: auto
  layer_norm: true
  proposals: 8
  horizon: 3
  imagined: 0.6
  divergence: 1.3
  imitation: 0.25
  pessimism: 0.25
  least_discount: 0.95
  updates: auto
  batch_size: 128
  learning_rate: 0.002

learn:
  every: 50

explore:
  warmup: auto
  correlation: auto
  bonus: 0.5
  noise: null
  policy: null

offline:
  updates: 5000
  holdout: 0.1
  penalty: 1.0
  cloning: 10.0

buffer:
  capacity: 1_000_000
  device: ${device}

eval:
  every: 10_000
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
