"""Speed, as ratios to peers that are timed in the same run on the same GPU."""

import itertools

from portakern.ops import FAMILIES
from portakern.tools.bench import generation, models
from portakern.tools.bench.measure import Row

ROWS: dict[str, list[Row]] = {
    **{name: [*itertools.chain(*family.gathered(family.bench, "ROWS"))] for name, family in FAMILIES.items()},
    "models": models.ROWS + generation.ROWS,
}
