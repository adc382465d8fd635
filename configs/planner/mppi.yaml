_target_: rlloop.planners.MPPI
temperature: 0.03
std: 2.0
std_ratio: 40.0
noise_beta: 1.0
