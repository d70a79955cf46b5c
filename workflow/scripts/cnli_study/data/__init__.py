"""Download, read, filter, subsample and perturb corpora."""
