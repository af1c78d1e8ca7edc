"""The cross-vendor matrix: the suite on every target within reach, and reports of the evidence that each one has."""
