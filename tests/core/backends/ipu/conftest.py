import importlib
import logging
import sys
from pathlib import Path

import pytest

_BOUND_TO_THE_SDK = ("poptorch", "popdist", "horovod")
_IMPORT_IT = tuple(
    f"maskwork.core.backends.ipu.{name}" for name in ("backend", "executables", "graph", "loader", "options")
)


def _forget_sdk():
    names = [name for name in sys.modules if name.partition(".")[0] in _BOUND_TO_THE_SDK or name in _IMPORT_IT]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def poptorch(monkeypatch):
    """A new double in place of the SDK. It is gone afterwards, or `--device auto` would find its IPUs."""
    real = _forget_sdk()
    monkeypatch.syspath_prepend(str(Path(__file__).with_name("double")))
    yield importlib.import_module("poptorch")
    _forget_sdk()
    sys.modules.update(real)


@pytest.fixture
def machine(poptorch):
    return poptorch.machine


@pytest.fixture
def no_sdk(monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.INFO, "maskwork")
    return caplog
