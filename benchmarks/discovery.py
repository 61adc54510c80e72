"""Measure the error rates that docs/discover.md reports.

python benchmarks/discovery.py errors [DUMP...] [--trials COUNT] [--scenario NAME...]
python benchmarks/discovery.py scores [--trials COUNT]

`errors` draws a new store and batch for each trial, from Gaussian classes or from a dump's val rows.
`scores` simulates the scores themselves, so it runs the statistics alone on many more trials.
"""

import argparse
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from openset_oracle.featurestore.reader import open_store
from openset_oracle.scoring import discover
from openset_oracle.scoring.discoveries.inference import infer_novelty
from openset_oracle.scoring.discoveries.ranks import ScoredRows, compute_q_values

FDR = 0.1
BATCH_ROW_COUNT, VAL_ROW_COUNT, TRAIN_ROW_COUNT = 600, 1500, 1500
GROUP_SIZE = 5


@dataclass(frozen=True)
class Scenario:
    """How a batch differs from independent rows with the val rows' class proportions."""

    unknown_fraction: float = 0.0
    row_count: int = BATCH_ROW_COUNT
    proportions: str = "equal"  # Or "one class", or "skewed": drawn from a Dirichlet distribution.
    dependence: str = "none"  # Or "groups", "repeats" or "copies".
    noise: float = 0.0  # In standard deviations of each column, as is `offset`.
    offset: float = 0.0


SCENARIOS = {
    **{
        f"{name}, {fraction:.0%}": Scenario(fraction, **options)
        for name, options in {
            "independent": {},
            "60 rows": {"row_count": 60},
            "skewed classes": {"proportions": "skewed"},
            "one class": {"proportions": "one class"},
            "groups": {"dependence": "groups"},
            "repeats": {"dependence": "repeats"},
            "copies": {"dependence": "copies"},
        }.items()
        for fraction in (0.0, 0.3)
    },
    "independent, 80%": Scenario(0.8),
    "noise": Scenario(noise=1.0),
    "offset": Scenario(offset=0.3),
}


@dataclass(frozen=True)
class Population:
    """A train split with its head, and labelled rows from which val rows and batches are drawn."""

    dump: dict[str, np.ndarray]
    latents: np.ndarray
    labels: np.ndarray


def simulate_population(rng: np.random.Generator) -> Population:
    """Return 5 known and 2 unknown Gaussian classes, which overlap and have unequal variances."""
    means, deviations = 0.9 * rng.normal(size=(7, 16)), rng.uniform(0.7, 1.4, 7)
    labels = np.concatenate([rng.integers(5, size=TRAIN_ROW_COUNT), rng.integers(7, size=8000)])
    latents = (means[labels] + deviations[labels, None] * rng.normal(size=(len(labels), 16))).astype("f4")
    count = TRAIN_ROW_COUNT
    dump = {"train_latents": latents[:count], "train_labels": labels[:count], "known": np.arange(5)}
    return Population(dump, latents[count:], labels[count:])


def load_population(path: Path) -> Population:
    """Return the val rows of the dump `path`, with a sample of its train rows."""
    store = open_store(path)
    labels = store.splits["train"].labels
    rows = np.random.default_rng(0).permutation(len(labels))[:TRAIN_ROW_COUNT]
    dump = {"train_latents": store.read("train", "latents")[rows], "train_labels": labels[rows]}
    dump["known"] = store.known
    if store.head is not None:
        dump |= {"head_weight": store.head.weight, "head_bias": store.head.bias}
    return Population(dump, store.read("val", "latents").astype("f4"), store.splits["val"].labels)


def draw_rows(
    rng: np.random.Generator, is_unknown: np.ndarray, weights: np.ndarray, row_count: int, fraction: float
) -> np.ndarray:
    """Return up to `row_count` distinct rows with the unknown `fraction`, each kind sampled by `weights`."""
    order = (rng.exponential(size=len(weights)) / weights.clip(1e-300)).argsort()[: np.count_nonzero(weights)]
    known, unknown = order[~is_unknown[order]], order[is_unknown[order]]
    row_count = min(row_count, int(len(known) / (1 - fraction)))
    unknown_count = round(fraction * row_count)
    return rng.permutation(np.concatenate([known[: row_count - unknown_count], unknown[:unknown_count]]))


def run_trial(population: Population, scenario: Scenario, rng: np.random.Generator) -> list[float]:
    """Return the values of one trial that `measure_errors` averages."""
    latents, labels, known = population.latents, population.labels, population.dump["known"]
    is_unknown, deviations = ~np.isin(labels, known), latents.std(axis=0)
    size = GROUP_SIZE if scenario.dependence == "groups" else 1
    val_rows = rng.permutation(np.flatnonzero(~is_unknown))[: VAL_ROW_COUNT // size]
    class_weights = np.ones(labels.max() + 1)
    if scenario.proportions == "skewed":
        class_weights[known] = rng.dirichlet(np.full(len(known), 2.0))
    elif scenario.proportions == "one class":
        class_weights[known] = known == rng.choice(known)
    weights = class_weights[labels]
    weights[val_rows] = 0
    rows = draw_rows(rng, is_unknown, weights, scenario.row_count // size, scenario.unknown_fraction)
    if scenario.dependence == "repeats":  # Only known rows repeat, which is the worst case for the rate.
        rows = rows.repeat(np.where(is_unknown[rows], 1, rng.geometric(0.4, len(rows))))
    elif scenario.dependence == "copies":
        rows = np.concatenate([rows, val_rows[: len(rows) // 2]])

    def expand_groups(rows: np.ndarray) -> np.ndarray:
        """A group is noisy views of one row."""
        values = latents[rows.repeat(size)]
        return values + 0.2 * deviations * rng.normal(size=values.shape) if size > 1 else values

    dump = population.dump | {
        "val_latents": expand_groups(val_rows),
        "val_labels": labels[val_rows.repeat(size)],
    }
    batch, truth, groups = expand_groups(rows), is_unknown[rows.repeat(size)], None
    if size > 1:
        dump |= {
            "val_groups": val_rows.repeat(size),
            "train_groups": -1 - np.arange(len(dump["train_labels"])),
        }
        groups = rows.repeat(size)
    shift = scenario.noise * rng.normal(size=batch.shape) + scenario.offset * rng.normal(size=batch.shape[1])
    result = discover(dump, batch + deviations * shift, fdr=FDR, groups=groups, threads=1)
    flagged, bound = result.flagged, result.unknown_fraction_low or 0.0
    return [
        (flagged & ~truth).sum() / max(1, flagged.sum()),
        bound > truth.mean(),
        result.drift,
        (flagged & truth).sum() / max(1, truth.sum()),
        truth.mean(),
        result.unknown_fraction or 0.0,
        bound,
    ]


def measure_errors(paths: list[Path], trial_count: int, names: list[str]) -> None:
    """Print the mean of each scenario. With no unknown rows, the FDR is the probability of any flag."""
    headings = ["FDR", "overshot", "drift", "recall", "true", "estimate", "bound"]
    for path in paths or [None]:
        print(f"{path.name if path else 'simulated':24}" + "".join(f"{text:>9}" for text in headings))
        population = load_population(path) if path else None
        for index, (name, scenario) in enumerate(SCENARIOS.items()):
            if names and not name.startswith(tuple(names)):
                continue
            rngs = [np.random.default_rng([index, trial]) for trial in range(trial_count)]
            values = [run_trial(population or simulate_population(rng), scenario, rng) for rng in rngs]
            print(f"  {name:22}" + "".join(f"{mean:9.3f}" for mean in np.mean(values, axis=0)), flush=True)


def draw_scored_rows(
    rng: np.random.Generator,
    row_count: int,
    proportions: np.ndarray,
    means: np.ndarray,
    fraction: float,
    size: int,
) -> tuple[ScoredRows, np.ndarray]:
    """Return rows in groups of `size` and their classes, of which -1 is unknown and has the `fraction`.

    The known classes have `proportions` and mean scores `means`. A fifth of their rows are misclassified, and
    score higher. Most of a score's variance is shared by its group.
    """
    unit_count, class_count = row_count // size, len(means)
    labels = np.where(
        rng.random(unit_count) < fraction, -1, rng.choice(class_count, unit_count, p=proportions)
    )
    is_wrong = rng.random(unit_count) < 0.2
    predicted = np.where(is_wrong, (labels + rng.integers(1, 4, unit_count)) % class_count, labels)
    predicted = np.where(labels < 0, rng.integers(class_count // 3, size=unit_count), predicted)
    scores = np.where(labels < 0, 3.5, means[labels] + 1.5 * is_wrong) + 0.9 * rng.normal(size=unit_count)
    units = np.arange(unit_count).repeat(size)
    scores = scores[units] + 0.45 * rng.normal(size=len(units))
    return ScoredRows(scores, predicted[units], units, np.ones(len(units))), labels[units]


def measure_score_errors(trial_count: int) -> None:
    """Print the error rates of the statistics, for 1,000 calibration rows and 1,000 batch rows."""
    print(
        f"{'classes, proportions, group size':36}"
        + "".join(f"{text:>16}" for text in ("no unknowns", "30% unknown"))
    )
    print(" " * 36 + f"{'flag':>8}{'bound':>8}{'FDR':>8}{'bound':>8}")
    concentrations = {"equal": 1e9, "slightly skewed": 30.0, "skewed": 2.0, "one class": 1e-9}
    for class_count, name, size in product((6, 60), concentrations, (1, 10)):
        rng, rates = np.random.default_rng([class_count, size]), np.zeros((2, 2))
        for index, trial in product(range(2), range(trial_count)):
            means, equal = 0.5 * rng.normal(size=class_count), np.full(class_count, 1 / class_count)
            calibration, labels = draw_scored_rows(rng, 1000, equal, means, 0, size)
            proportions = rng.dirichlet(np.full(class_count, concentrations[name]))
            batch, batch_labels = draw_scored_rows(rng, 1000, proportions, means, 0.3 * index, size)
            inference = infer_novelty(calibration, labels, batch, trial)
            flagged, truth = compute_q_values(inference.p_values) <= FDR, batch_labels < 0
            rates[index] += (
                (flagged & ~truth).sum() / max(1, flagged.sum()),
                inference.fraction_low > truth.mean(),
            )
        cells = "".join(f"{rate:8.3f}" for rate in rates.ravel() / trial_count)
        print(f"{f'{class_count}, {name}, {size}':36}{cells}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=["errors", "scores"])
    parser.add_argument("dumps", nargs="*", type=Path)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--scenario", nargs="+", default=[])
    arguments = parser.parse_args()
    if arguments.measurement == "errors":
        measure_errors(arguments.dumps, arguments.trials, arguments.scenario)
    else:
        measure_score_errors(arguments.trials)


if __name__ == "__main__":
    main()
