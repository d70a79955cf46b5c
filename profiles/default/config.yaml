# Snakemake applies this profile in addition to any other, with higher precedence, so it must not
# contain site-specific settings.

# Output file names encode each job's settings, so Snakemake's other rerun triggers are disabled.
rerun-triggers: [mtime]
# Every job is idempotent, and an interrupted training job resumes.
rerun-incomplete: true
# This starts jobs in order of priority. The default runs an ILP solver process for each job.
scheduler: greedy
printshellcmds: true
