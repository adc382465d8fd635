_target_: rlloop.planners.MPPI
temperature: 0.1
std: 0.6
noise_beta: 2.0
