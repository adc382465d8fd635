# python -m rlloop.train -m seed=0,1,2 hydra/launcher=slurm hydra.launcher.partition=NAME
defaults:
  - submitit_slurm

cpus_per_task: ${threads}
mem_gb: 4
timeout_min: 240
# The warning before a time limit, in which a job saves; it then requeues itself, this many times at most.
signal_delay_s: 120
max_num_timeout: 100
