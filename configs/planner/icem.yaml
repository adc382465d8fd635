_target_: rlloop.planners.ICEM
elite_fraction: 0.1
keep_fraction: 0.3
decay: 1.25
init_std: 0.7
min_std: 0.05
momentum: 0.1
noise_beta: 2.0
