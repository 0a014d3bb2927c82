"""Where the configs and the sample are: inside an installed package, or beside a checkout's."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

CONF = _ROOT / "conf"
SAMPLE = _ROOT / "data" / "fashion_mnist.npz"
