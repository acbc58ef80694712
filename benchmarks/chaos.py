"""Random faults, two at a time: python -m benchmarks.chaos [--rounds 500] [--first SEED] [--workers 4]"""

import argparse
import multiprocessing
import sys
from collections import Counter

from tests.lab.chaos import Arena
from tests.lab.site import Site


def play(seeds):
    tally = Counter()
    with Site(3) as site:
        arena = Arena(site)
        for seed in seeds:
            try:
                played = arena.play(seed)
            except AssertionError as violation:
                print(f"VIOLATION {violation}\n", flush=True)
                tally["violations"] += 1
                continue
            cause = played.report and played.report["cause"]
            ending = cause["kind"] if cause else "success" if played.report else "launcher killed"
            tally.update([f"ended in {ending}", f"rounds where {len(played.struck)} faults landed"])
            tally["rounds with shared ssh connections"] += bool(played.sharing)
            tally["rounds with standbys"] += played.warm
            tally["rounds with a warm restart"] += played.went_warm
            tally["rounds that shrank"] += bool(played.report and played.report["world_size"] < 4)
            tally.update(key for phase, fault, _ in played.struck for key in (f"fault {fault}", f"phase {phase}"))
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.rounds)
    with multiprocessing.Pool(options.workers) as pool:
        total = sum(pool.imap_unordered(play, [seeds[at : at + 10] for at in range(0, len(seeds), 10)]), Counter())
    print(*(f"{number:5} {what}" for what, number in sorted(total.items())), sep="\n")
    print(f"{options.rounds} rounds, {total['violations']} violations")
    sys.exit(bool(total["violations"]))
