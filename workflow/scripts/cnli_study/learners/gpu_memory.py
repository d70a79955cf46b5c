"""The optional interface of a kind of learner whose jobs may share a GPU by default."""

from abc import ABC, abstractmethod

from cnli_study.learners.kind import Workload


class GpuMemoryEstimator(ABC):
    """A `LearnerKind` that knows its GPU memory, which `jobs_per_gpu: auto` needs to share GPUs."""

    @abstractmethod
    def estimate_gpu_bytes(self, workload: Workload, tokens_per_row: int) -> float:
        """Return the peak GPU memory of a run's jobs, for rows of `tokens_per_row` tokens."""
