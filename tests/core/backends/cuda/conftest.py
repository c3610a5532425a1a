import contextlib

import pytest
import torch

from maskwork.core.backends.pytorch.capabilities import HAS_COMPILE
from maskwork.core.models import constants


class _RealGpu:
    @contextlib.contextmanager
    def no_waits(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def imitated_gpu():
    if not HAS_COMPILE or torch.cuda.is_available():
        pytest.skip("the imitation needs torch 2.5, and no real GPU")
    from tests.core.backends.cuda.imitation import Gpu

    with Gpu() as gpu:
        yield gpu
    constants._kept.cache_clear()


@pytest.fixture(params=["imitated", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    if request.param == "imitated":
        return request.getfixturevalue("imitated_gpu")
    if not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    return _RealGpu()
