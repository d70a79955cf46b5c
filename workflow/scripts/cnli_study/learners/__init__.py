"""The kinds of learner that a study can train. Other packages reach them through `registry`."""
