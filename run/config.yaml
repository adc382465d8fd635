seed: 0
steps: 60
num_envs: 1
device: cpu
backend: auto
precision: float32
threads: 1
discount: 0.99
terminal_reward: 0.0
forfeit: true
reward: null
termination: null
move_cost:
- 0.0
dataset: null
start_from: null
resume: null
env:
  id: toys:Point-v0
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
  prices: []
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
  _target_: rlloop.planners.CEM
  horizon: 4
  population: 16
  iterations: 2
  deadline_ms: null
  offsets: true
  knots: 0
  solver_iterations: 0
  moves: 12
  linearisations: 0
  setpoint_rate: null
  elite_fraction: 0.2
  rank_decay: 0.7
  init_std: 2.0
  std_ratio: 40.0
  min_std: 0.02
  momentum: 0.0
  noise_beta: 1.0
model:
  network: null
  physics: null
  loss: null
  kwargs: {}
  history: 1
  linear: false
  method: least_squares
  observer_speed: 1.0
  resolution: 0
  code: 16
  members: 2
  hidden:
  - 16
  particles: 1
  sample_noise: false
  updates: 0.5
  taper: 5000
  batch_size: 32
  learning_rate: 0.004
  weight_decay: 0.01
value:
  learned: true
  learner: null
  hidden:
  - 16
  layer_norm: true
  proposals: 8
  horizon: 3
  imagined: 0.6
  divergence: 1.3
  imitation: 0.25
  pessimism: 0.25
  updates: 0.1
  batch_size: 16
  learning_rate: 0.002
learn:
  every: 10
explore:
  warmup: 20
  correlation: 0.64
  bonus: 0.5
  noise: null
  policy: null
offline:
  updates: 250
  holdout: 0.1
  penalty: 1.0
  cloning: 10.0
buffer:
  capacity: 1000000
  device: cpu
eval:
  every: 10000
  episodes: 0
  max_steps: null
  seed: 1000
checkpoint:
  every: 1000
  replay: true
