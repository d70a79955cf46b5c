"""The schema of study files, and the code that layers, expands and validates them."""
