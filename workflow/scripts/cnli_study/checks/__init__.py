"""Validity checks, which withhold or qualify a verdict. Importing a module registers its checks."""

from cnli_study.checks import data, examples, leakage, learning, protocol, runs

__all__ = ["data", "examples", "leakage", "learning", "protocol", "runs"]
