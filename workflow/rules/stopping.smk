# Patches Snakemake's SIGTERM handler. Reads and writes no file.

from threading import Thread

from snakemake.scheduling.job_scheduler import JobScheduler


def exit_from_another_thread(scheduler, *_signal, handler=JobScheduler.exit_gracefully):
    """Run Snakemake's signal handler in a new thread.

    The handler acquires a lock, so it would deadlock if the interrupted code held that lock.
    """
    Thread(target=handler, args=[scheduler], daemon=True).start()


JobScheduler.exit_gracefully = exit_from_another_thread
