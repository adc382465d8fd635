# Every key and its default; docs/config.md explains them. The env preset comes last, so it wins.
# ${oc.select:auto,X} reads as X, unless the recipe for a value of actions applies: see rlloop/recipes.py.
defaults:
  - _self_
  - planner: cem
  - value: learned
  - env: pendulum
  - override hydra/job_logging: none

seed: 0
steps: 10_000
num_envs: 1
device: auto
backend: auto
threads: 1
discount: ${oc.select:auto,0.99}
terminal_reward: 0.0
reward: null
termination: null
dataset: null
resume: null

env:
  id: null
  kwargs: {}
  wrappers: []
  action_repeat: 1
  action_low: null
  action_high: null

planner:
  horizon: ${oc.select:auto,20}
  population: 32
  iterations: 2

model:
  members: ${oc.select:auto,3}
  hidden: ${oc.select:auto,[64,64]}
  particles: 1
  sample_noise: ${oc.select:auto,true}
  updates: 2.0
  taper: ${oc.select:auto,0}
  batch_size: 128
  learning_rate: ${oc.select:auto,5e-3}
  weight_decay: 0.01

value:
  kind: ${oc.select:auto,state}
  hidden: ${oc.select:auto,[64,64]}
  proposals: 8
  horizon: ${oc.select:auto,5}
  candidates: 4
  real_weight: 0.1
  updates: ${oc.select:auto,0.5}
  batch_size: 128
  learning_rate: 2e-3

learn:
  every: 50

explore:
  warmup: ${oc.select:auto,200}
  correlation: ${oc.select:auto,0.8}
  bonus: ${oc.select:auto,1.0}
  noise: ${oc.select:auto,0.0}

offline:
  updates: 5000
  holdout: 0.1
  penalty: 1.0

buffer:
  capacity: 1_000_000
  device: ${device}

eval:
  every: ${oc.select:auto,2000}
  episodes: 10
  max_steps: null
  seed: 1000

checkpoint:
  every: 1000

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
