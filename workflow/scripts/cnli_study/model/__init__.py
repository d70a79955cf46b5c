"""Tokenise, train, select checkpoints and predict. This is the only package that imports torch."""

import os

_ENVIRONMENT_DEFAULTS = {
    # transformers would otherwise replace layers with code that it downloads from the Hub.
    "USE_HUB_KERNELS": "NO",
    # Huge pages for large CPU tensors cause far fewer page faults as a job's memory grows.
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN caches about 1 MB per matrix multiplication shape, and most batches have new shapes.
    # 256 entries cover one step, whereas the default of 1,024 fragments the heap over a run.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "256",
}


def set_environment_defaults() -> None:
    """Set the variables that configure torch and transformers, unless the user has set them.

    Some are read at import and others at first use. A forked job replaces its environment between
    the two, so `Runtime` calls this again.
    """
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)


set_environment_defaults()
