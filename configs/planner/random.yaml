_target_: rlloop.planners.RandomShooting
std: 0.8
noise_beta: 2.0
