"""The functions that the workflow's rules call. Their parameters are the keys of the job spec."""
