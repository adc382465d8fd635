_target_: rlloop.planners.CEM
elite_fraction: 0.1
init_std: 0.7
min_std: 0.05
momentum: 0.0
noise_beta: 2.0
