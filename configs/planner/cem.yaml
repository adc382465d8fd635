_target_: rlloop.planners.CEM
elite_fraction: ${oc.select:auto,0.1}
rank_decay: ${oc.select:auto,0.5}
init_std: ${oc.select:auto,2.0}
std_ratio: ${oc.select:auto,40.0}
min_std: 0.02
momentum: 0.0
noise_beta: 1.0
