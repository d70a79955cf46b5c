"""Run the fork server of one Snakemake process, which starts it with `start_fork_server`."""

from cnli_study.jobs.fork_server import main

if __name__ == "__main__":
    main()
