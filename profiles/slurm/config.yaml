# Usage: snakemake --profile profiles/slurm. Change only the three lines marked EDIT.
executor: slurm
jobs: 200
# Maximum number of queued or running training and evaluation jobs. Evaluations have priority, so
# this also bounds disk usage: see `cnli-study plan STUDY --profile slurm`.
resources:
  gpu: 8

# Write each name inside both pairs of quotes, as in "'gpu'". Snakemake would evaluate a bare `all`
# or `open` as Python.
default-resources:
  slurm_account: "''" # EDIT: your account. Empty lets the plugin guess.
  slurm_partition: "''" # EDIT: a partition without GPUs. Empty is the cluster's default.

set-resources:
  finetune: &gpu_job
    slurm_partition: "''" # EDIT: a partition with GPUs.
    gpu: 1
  evaluate: *gpu_job

set-threads:
  finetune: 2
  evaluate: 2

# Each retry requests more time and memory, up to a cap, and training resumes from its saved state.
retries: 3
# A pre-empted job is requeued if the cluster allows it, and retried otherwise.
slurm-requeue: true
keep-going: true
# Shared file systems can delay the visibility of a finished job's files.
latency-wait: 60
# sacct, the default, hangs on clusters without accounting.
slurm-status-command: squeue
