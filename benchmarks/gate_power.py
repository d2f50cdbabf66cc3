"""The gate's false promotions and its power over a simulated year of nightly refits.

The test split starts at 120 rows and grows each night. The gate's levels are compared with levels
that restart whenever the split doubles, which spend the error budget several times.
"""

import numpy as np
from scipy import stats

from corrsteer.gate.attempts import compute_attempt_level
from corrsteer.gate.settings import GateSettings

GATE = GateSettings()
NIGHT_COUNT, FIRST_SIZE, HISTORY_COUNT = 365, 120, 20_000
# The probabilities that a row is fixed and that it is broken.
USELESS_PACK = (0.05, 0.05)
GOOD_PACKS = {"+3 points": (0.05, 0.02), "+5 points": (0.075, 0.025), "+10 points": (0.125, 0.025)}


def compute_restarting_levels(sizes):
    levels, attempt, start_size = [], 0, 0
    for size in sizes:
        attempt, start_size = (1, size) if size >= 2 * start_size else (attempt + 1, start_size)
        levels.append(GATE.alpha / (attempt * (attempt + 1)))
    return np.array(levels)


def simulate_nights(generator, sizes, probabilities):
    """Return each night's p-value and whether the other rules hold: [histories, nights]."""
    draws = generator.multinomial(
        sizes, [*probabilities, 1 - sum(probabilities)], (HISTORY_COUNT, len(sizes))
    )
    fixed, broken = draws[..., 0], draws[..., 1]
    meets_rules = (
        (fixed - broken >= GATE.min_gain * sizes)
        & (broken <= GATE.max_ser * (fixed + broken))
        & (broken <= GATE.max_broken * sizes)
    )
    return stats.binom.sf(fixed - 1, fixed + broken, 0.5), meets_rules


def main():
    generator = np.random.default_rng(0)
    gate_levels = np.array([compute_attempt_level(GATE.alpha, n + 1) for n in range(NIGHT_COUNT)])
    for rows_per_night in (4, 40):
        sizes = FIRST_SIZE + rows_per_night * np.arange(NIGHT_COUNT)
        schedules = {"gate": gate_levels, "restarting": compute_restarting_levels(sizes)}
        print(f"{rows_per_night} rows a night")
        p, meets_rules = simulate_nights(generator, sizes, USELESS_PACK)
        for name, levels in schedules.items():
            rate = ((p <= levels) & meets_rules).any(axis=1).mean()
            print(f"  {name}: a useless pack is promoted in {rate:.1%} of years")
        for gain, probabilities in GOOD_PACKS.items():
            p, meets_rules = simulate_nights(generator, sizes, probabilities)
            for name, levels in schedules.items():
                power = ((p <= levels) & meets_rules).mean()
                print(f"  {name}: a pack of {gain} passes on {power:.1%} of nights")


if __name__ == "__main__":
    main()
