"""Value types that the layers share: tasks, runs, records, outcomes and the learner protocol."""
