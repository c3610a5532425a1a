"""Parts of torch that are not public, and whose loss would otherwise be silent."""

import multiprocessing

import pytest
import torch

from maskwork.core.backends.loading import load_batches
from maskwork.core.backends.pytorch import capabilities
from tests import runs

fused = pytest.mark.skipif(not capabilities.HAS_FUSED_CPU_OPTIMISER, reason="this torch has no fused AdamW on the CPU")


def update(divisor, finite):
    """One update from gradients of 8, made as on a GPU, where the host never looks at `finite`."""
    backend = runs.job("mae").open_backend()
    before, gradients = backend.weights(), []
    for parameter in backend.method.parameters():
        parameter.grad = torch.full_like(parameter, 8)
        gradients.append(parameter.grad)
    backend._optimiser._update(gradients, torch.tensor(divisor), torch.tensor(finite))
    moved = [not torch.equal(tensor, before[name]) for name, tensor in backend.weights().items()]
    return any(moved), backend.state()["adamw/encoder.cls_token/exp_avg"].mean().item()


@fused
def test_the_fused_optimiser_divides_by_the_scale():
    assert update(4.0, True) == (True, pytest.approx(0.1 * 8 / 4))


@fused
def test_the_fused_optimiser_skips_when_it_is_told_to():
    assert update(4.0, False) == (False, 0)


def test_closing_a_loader_stops_its_workers_while_its_iterator_is_still_held():
    feed, before = runs.job("mae").feed, set(multiprocessing.active_children())
    batches = load_batches(feed.tickets(range(feed.steps)), feed.collate, workers=1)
    next(batches)
    held, workers = batches.gi_frame.f_locals["batches"], set(multiprocessing.active_children()) - before
    batches.close()
    assert held is not None and [worker.is_alive() for worker in workers] == [False]
