"""Look-alikes of other systems' commands. They are not installed: `raccoon shims DIR` writes them."""

SHIMS = ("qsub", "qstat", "qdel", "srun")
MARK = "# Written by `raccoon shims`."


def is_shim(path: str | None) -> bool:
    if path is None:
        return False
    try:
        with open(path, "rb") as file:
            return MARK.encode() in file.read(8192)
    except OSError:
        return False
