"""Inter-process locks that are released if their holder is killed, and GPU assignment."""

import errno
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import filelock

from cnli_study.base import gpus
from cnli_study.base.files import compute_digest

# Lustre, NFS and other file systems without flock return these. 524 is the kernel's ENOTSUPP.
_FLOCK_UNSUPPORTED_ERRNOS = {errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, 524}
_POLL_SECONDS = 0.05
LEASE_SECONDS = 40.0
# The id of the process that claimed the GPU, as its child processes inherit it.
CLAIM_VARIABLE = "CNLI_STUDY_GPU_CLAIM"


@contextmanager
def acquire_lock(path: Path, timeout_seconds: float = -1) -> Iterator[None]:
    """Hold an exclusive lock on `path`, using a lease file where flock is unsupported.

    Raises:
        TimeoutError: If another process still holds the lock after `timeout_seconds`. A negative
            timeout waits indefinitely.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, timeout_seconds, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
            # A killed holder is detected only when its lease expires, so the timeout must be
            # longer than the lease.
            lease_timeout = -1 if timeout_seconds < 0 else timeout_seconds + 1.5 * LEASE_SECONDS
            lease_path = path.with_suffix(".lease")
            stack.enter_context(
                filelock.SoftFileLease(
                    lease_path, lease_duration=LEASE_SECONDS, timeout=lease_timeout
                )
            )
        yield


@dataclass(frozen=True)
class GpuClaim:
    """The locks that this process holds on one GPU.

    A GPU has one lock per slot, and an admission lock that a process must hold to acquire a slot.
    """

    _lock_prefix: Path
    _slot_count: int
    _held_locks: ExitStack

    def _acquire(self, name: int | str, timeout_seconds: float) -> AbstractContextManager[None]:
        return acquire_lock(Path(f"{self._lock_prefix}-{name}"), timeout_seconds)

    def try_acquire_slot(self, slot: int) -> bool:
        """Acquire `slot`, or return False if it is held or the GPU is reserved for one process."""
        with suppress(TimeoutError), self._acquire("admission", 0):
            self._held_locks.enter_context(self._acquire(slot, 0))
            return True
        return False

    def acquire_all_slots(self) -> None:
        """Release this process's slot, and wait until it is the only holder of the GPU.

        Releasing first prevents a deadlock between two callers. Holding the admission lock keeps
        new jobs out, so that the wait ends when the running jobs do.
        """
        self._held_locks.close()
        for name in ("admission", *range(self._slot_count)):
            self._held_locks.enter_context(self._acquire(name, -1))


@contextmanager
def claim_gpu(jobs_per_gpu: int) -> Iterator[GpuClaim | None]:
    """Wait for one of the `jobs_per_gpu` slots of any GPU, and restrict this process to that GPU.

    The context's value is None if no GPU is visible.
    """
    # Two SLURM allocations on one node may both number their GPUs from 0. A study that a job's
    # command starts needs separate locks too, or it would wait for that job's slot.
    namespace = [os.environ.get(name, "") for name in ("SLURM_JOB_ID", CLAIM_VARIABLE)]
    gpu_ids = gpus.parse_visible_devices() or []
    if "SLURM_JOB_ID" in os.environ and len(gpu_ids) == 1:
        namespace.append(os.environ.get("SLURM_STEP_ID", ""))
    else:
        gpu_ids = gpus.list_visible_gpus(is_required=True)
    if not gpu_ids:
        yield None
        return
    lock_directory = Path(tempfile.gettempdir(), f"cnli-study-{os.getuid()}")
    with ExitStack() as held_locks:
        for gpu, slot in cycle((gpu, slot) for slot in range(jobs_per_gpu) for gpu in gpu_ids):
            lock_prefix = lock_directory / compute_digest(*namespace, gpu)
            claim = GpuClaim(lock_prefix, jobs_per_gpu, held_locks)
            if claim.try_acquire_slot(slot):
                os.environ[gpus.get_visibility_variable()] = gpu
                os.environ[CLAIM_VARIABLE] = str(os.getpid())
                break
            time.sleep(_POLL_SECONDS)
        yield claim
