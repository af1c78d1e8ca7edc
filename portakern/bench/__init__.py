"""Speed, as ratios to peers that are timed in the same run on the same GPU."""

from portakern.bench import attention, gated_delta, generation, int8, inverse, models, softmax
from portakern.bench.measure import Row

ROWS: dict[str, list[Row]] = {
    "attention": attention.ROWS,
    "softmax": softmax.ROWS,
    "int8": int8.ROWS,
    "inverse": inverse.ROWS + gated_delta.ROWS,
    "models": models.ROWS + generation.ROWS,
}
