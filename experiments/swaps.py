"""Each planner on one trained run, with its time for a decision: python -m experiments.swaps [RUN]"""

import argparse

from experiments.common import save, shown
from experiments.learning import cheetah_run
from rlloop.commands.assessment import Request, assess

PLANNERS = ("cem", "icem", "mppi", "random", "gradient")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help="by default, an untuned cheetah-run of 100,000 steps")
    run = parser.parse_args().run or str(cheetah_run())
    request, rows = Request(run, episodes=10, seed=1000, video=False, device="cpu"), []
    for population in (8, 64):
        for planner in PLANNERS:
            result = assess(request, [f"planner={planner}", f"planner.population={population}"])
            kept = ("env", "planner", "mean_return", "interval", "latency_ms")
            rows.append(shown({"population": population} | {key: result[key] for key in kept}))
    save("swaps", rows)


if __name__ == "__main__":
    main()
