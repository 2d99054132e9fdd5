"""Writing files that are private, and that survive a power cut."""

import os


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def private(path: str, flags: int) -> int:
    """An opener for files that only their owner reads."""
    return os.open(path, flags, 0o600)


def write_durably(path: str, data: bytes) -> None:
    with open(f"{path}.new", "wb", opener=private) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.rename(f"{path}.new", path)
    sync_folder(os.path.dirname(path))


def replace_file(path: str, data: bytes) -> None:
    """Replace a private file in one step, without waiting for the disk."""
    with open(f"{path}.new", "wb", opener=private) as file:
        file.write(data)
    os.rename(f"{path}.new", path)
