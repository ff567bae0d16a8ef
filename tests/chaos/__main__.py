"""`make chaos`: scenarios on real workers, routers and Redis. Exits 1 if a promise is broken."""

import argparse
import sys
from collections import Counter

from tests.chaos import failing_parts, noisy_neighbour, single_faults, usage

SCENARIOS = {
    "failing-parts": failing_parts.run,
    "single-faults": single_faults.run,
    "noisy-neighbour": noisy_neighbour.run,
    "usage": usage.run,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SCENARIOS, help="run one scenario")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--faults",
        type=int,
        default=100,
        help="in failing-parts and single-faults; a quarter of it in usage",
    )
    parser.add_argument("--requests", type=int, default=2000, help="in the same two, at least")
    arguments = parser.parse_args()
    broken = Counter()
    for name in [arguments.only] if arguments.only else SCENARIOS:
        print(f"\n== {name}", flush=True)
        broken.update(f"{name}: {what}" for what in SCENARIOS[name](arguments))
    if broken:
        sys.exit("\n".join(f"Broken, {count} times: {what}" for what, count in broken.items()))
    print("Every promise held.")


if __name__ == "__main__":
    main()
