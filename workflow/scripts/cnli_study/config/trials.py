"""Generate the learning rate, batch size and seed of each trial, which all training sets share."""

from itertools import product

from cnli_study.base.files import compute_seeded_rank
from cnli_study.config.schema import Experiment
from cnli_study.domain.runs import Trial


def generate_trials(study: Experiment) -> list[Trial]:
    """Return the study's trials, in order.

    A grid search crosses every (learning rate, batch size) combination with every seed in
    `grid_seeds`. A random search uses every combination once before it repeats any. Its trials do
    not depend on the trial count, so increasing `trials` preserves the earlier ones.
    """
    combinations = list(product(sorted(study.learning_rates), sorted(study.batch_sizes)))
    if study.search == "grid":
        return [Trial(*pair, seed) for seed in study.grid_seeds for pair in combinations]
    trials = []
    for index in range(study.trials):
        cycle_index, offset = divmod(index, len(combinations))
        shuffled = sorted(
            combinations, key=lambda pair: compute_seeded_rank(study.seed, cycle_index, pair)
        )
        trials.append(
            Trial(*shuffled[offset], compute_seeded_rank("seed", study.seed, index) % 2**31)
        )
    return trials
