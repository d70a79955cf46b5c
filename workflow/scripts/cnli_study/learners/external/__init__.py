"""The learner that runs a user's external command instead of the built-in trainer."""
