_target_: rlloop.planners.CEM
elite_fraction: 0.2
rank_decay: 0.7
init_std: 2.0
std_ratio: 40.0
min_std: 0.02
momentum: 0.0
noise_beta: 1.0
