import os
from pathlib import Path


def user_cache() -> Path:
    """The folder for files that need not outlive a job."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "simclr-vit")
