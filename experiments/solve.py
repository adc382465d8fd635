"""Steps and seconds of training to solve a task, against a model-free peer. The two take turns, on one thread."""

from experiments.common import peers, save, scratch, shown, train

# preset: env, threshold, peer, and the steps between two evaluations of rlloop and of the peer
TASKS = {
    "pendulum": ("Pendulum-v1", -200, "SAC", 50, 250),
    "cartpole": ("CartPole-v1", 475, "PPO", 250, 512),
    "inverted_pendulum": ("InvertedPendulum-v5", 950, "SAC", 250, 250),
}
GIVE_UP = 10_000


def main() -> None:
    rows = []
    with peers() as call:
        for preset, (env_id, threshold, peer, every, peer_every) in TASKS.items():
            for seed in range(5):
                with scratch() as path:
                    for steps in range(every, GIVE_UP + 1, every):
                        settings = f"env={preset} seed={seed} steps={steps} eval.every=0 eval.episodes=20"
                        ours = train(settings, path)["curve"]
                        if ours[-1][2] >= threshold:
                            break
                theirs = call("solve", peer=peer, env_id=env_id, threshold=threshold, every=peer_every, seed=seed)
                for agent, curve in (("rlloop", ours), (peer, theirs)):
                    rows.append(
                        shown({"env": env_id, "threshold": threshold, "agent": agent, "seed": seed, "curve": curve})
                    )
    save("solve", rows)


if __name__ == "__main__":
    main()
