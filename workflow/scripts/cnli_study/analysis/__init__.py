"""Derive a study's result tables from its runs' per-example predictions."""
