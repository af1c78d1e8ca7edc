"""Speed, as ratios to peers that are timed in the same run on the same GPU."""

from portakern.bench import attention, int8, inverse, softmax
from portakern.bench.measure import Row

ROWS: dict[str, list[Row]] = {
    "attention": attention.ROWS,
    "softmax": softmax.ROWS,
    "int8": int8.ROWS,
    "inverse": inverse.ROWS,
}
