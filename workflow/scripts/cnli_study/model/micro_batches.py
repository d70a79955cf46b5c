"""Split a batch into micro-batches of rows with similar length, to minimise padding."""

import numpy as np
from numpy.typing import NDArray

from cnli_study.model.runtime import Runtime

# The cost of one more micro-batch, in tokens. A CPU reads every weight again, and multiplies
# smaller matrices less efficiently. The value for bf16, which multiplies faster, is an estimate.
_CPU_OVERHEAD_TOKENS = {"fp32": 64, "bf16": 128}
# A GPU launches every kernel again, which matters less for a larger model. Both are estimates.
_GPU_OVERHEAD_TOKENS_TIMES_PARAMETERS, _MIN_GPU_OVERHEAD_TOKENS = 1e12, 300


def estimate_micro_batch_overhead(runtime: Runtime, parameter_count: int) -> float:
    """Return the fixed cost of one micro-batch, as an equivalent number of tokens.

    It never depends on a timing, so that a resumed run splits and rounds identically.
    """
    if runtime.device.type == "cpu":
        return _CPU_OVERHEAD_TOKENS[runtime.precision]
    return max(_MIN_GPU_OVERHEAD_TOKENS, _GPU_OVERHEAD_TOKENS_TIMES_PARAMETERS / parameter_count)


def split_micro_batches(
    descending_lengths: NDArray[np.int64], overhead_tokens: float, max_rows: int
) -> list[slice]:
    """Return the cheapest split of the rows into consecutive slices of at most `max_rows` rows.

    A slice costs its padded token count plus `overhead_tokens`.
    """
    row_count = len(descending_lengths)
    # For the suffix at each start row: its minimum cost, and the end of its first micro-batch.
    min_costs, ends = np.zeros(row_count + 1), [row_count] * row_count
    for start in range(row_count - 1, -1, -1):
        sizes = np.arange(1, min(max_rows, row_count - start) + 1)
        costs = overhead_tokens + sizes * descending_lengths[start] + min_costs[start + sizes]
        min_costs[start], ends[start] = costs.min(), start + int(sizes[costs.argmin()])
    slices = [slice(0, ends[0])]
    while (start := slices[-1].stop) < row_count:
        slices.append(slice(start, ends[start]))
    return slices
