"""The terminal commands `init`, `plan`, `run`, `status` and `clean`."""
