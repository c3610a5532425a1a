"""Pre-train vision transformers by hiding part of the input.

The names in `__all__`, here and in `maskwork.datasets`, are the public API. They are imported on first use, so that
the command line starts quickly.
"""

from maskwork.errors import RunFailed, UserError
from maskwork.lazy import lazy_names
from maskwork.threads import spin_briefly

spin_briefly()

__version__ = "0.5.0"
__all__ = [
    "RunFailed",
    "UserError",
    "compare",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "fit",
    "load_encoder",
    "predict",
    "pretrain",
    "probe",
    "report",
    "select",
]

__getattr__ = lazy_names("maskwork.commands", **{name: name for name in __all__ if name.islower()})
