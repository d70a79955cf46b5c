"""Unpack the evaluation logs in `inputs/evaluation_logs.tar.xz`."""

import tarfile
from pathlib import Path

ARCHIVE_PATH = Path(__file__).parent / "inputs/evaluation_logs.tar.xz"


def extract_logs(name, destination):
    """Extract the directory `name`, and return the path of each of its arms, by name."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        members = [member for member in archive if member.name.startswith(f"{name}/")]
        archive.extractall(destination, members)
    return {path.name: path for path in (destination / name).iterdir()}
