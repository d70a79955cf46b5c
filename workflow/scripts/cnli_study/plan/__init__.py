"""Derive the jobs of a resolved study. This package imports quickly, to keep dry runs fast."""
