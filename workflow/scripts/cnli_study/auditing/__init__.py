"""Compute data statistics and detect data problems, for one file or for an entire study."""
