_target_: rlloop.planners.CEM
elite_fraction: auto
rank_decay: auto
init_std: auto
std_ratio: auto
min_std: 0.02
momentum: 0.0
noise_beta: 1.0
