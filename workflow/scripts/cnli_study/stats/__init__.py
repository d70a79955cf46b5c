"""Metrics, confidence intervals, verdicts and power analysis, as pure functions of arrays."""
