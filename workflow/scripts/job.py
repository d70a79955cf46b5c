"""Run one job of the workflow: `python [-S] job.py RULE SPEC [--log FILE]`, with SPEC in JSON.

With -S, the interpreter skips `site`, which a client of the fork server does not need. If no server
accepts the job, the script restarts without that option.
"""

import os
import sys

if __name__ == "__main__":
    # PYTHONSAFEPATH removes this directory, and -S the installed package.
    sys.path.append(os.path.dirname(__file__))  # noqa: PTH120
    from cnli_study.jobs.fork_client import delegate_job

    delegate_job()
    if sys.flags.no_site:
        os.execv(sys.executable, [sys.executable, *sys.argv])

    from cnli_study.jobs.dispatch import main

    raise SystemExit(main())
