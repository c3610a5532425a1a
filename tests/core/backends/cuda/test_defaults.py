"""What a GPU gets without being asked. None of these needs one."""

import contextlib
import logging
import os
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import maskwork
from maskwork.commands.doctor import doctor
from maskwork.config.resolving import limits
from maskwork.core.backends import describe_machine, host_device
from maskwork.core.backends.base import Group, Steps
from maskwork.core.backends.pytorch import capabilities
from maskwork.core.backends.pytorch.one_graph import OneGraph
from maskwork.core.backends.pytorch.runners import WholeModel
from maskwork.core.measure.profiling import time_by_kind
from maskwork.core.run.failures import explaining_failures
from tests import runs

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory.*no accelerator")
modern = pytest.mark.skipif(not capabilities.HAS_COMPILE, reason="needs torch 2.5")
CUDA = {"device": "cuda", "precision": "float32", "batch_size": 4}


def backward(job, runner=WholeModel, group=None, method=None, scale=1.0):
    method = method or job.build_method()
    batch = job.feed.collate(next(job.feed.tickets([0])))
    return lambda: runner(method, group or Group(), job.execution).backward(iter([batch]), 1, torch.tensor(scale))


@modern
def test_the_first_loss_scale_keeps_the_gradients_of_a_large_batch():
    def error(job):  # eight samples, weighted as each of 4,096 with a hundred times the patch values would be
        share, found = 8 / 4096 / 100, []
        for one, scale in ((job, job.execution.loss_scale), (runs.job("mae"), 1.0)):
            method = one.build_method()
            backward(one, method=method, scale=scale * share)()
            found.append(torch.cat([p.grad.flatten() for p in method.encoder.blocks.parameters()]) / scale)
        return float((found[0] - found[1]).norm() / found[1].norm())

    usual, low = runs.job("mae", precision="float16"), runs.job("mae", precision="float16", loss_scale=128)
    assert (usual.config.loss_scale, low.config.loss_scale) == (65536, 128)
    assert error(usual) < 0.01 and error(low) > 0.05


@modern
def test_replicas_have_most_gradients_before_the_backward_pass_reaches_the_first_block():
    class Pair(Group):
        size = 2

    job, ready, then = runs.job("mae", precision="bfloat16", depth=8), [], []
    method = job.build_method()
    for parameter in method.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: ready.append(parameter.numel()))
    method.encoder.blocks[0].register_forward_hook(
        lambda block, inputs, output: output.register_hook(lambda gradient: then.append(sum(ready))) and None
    )
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        backward(job, group=Pair(), method=method)()
    finally:
        dist.destroy_process_group()
    assert then[0] / sum(ready) > 0.75


def test_all_shapes_are_recorded_in_one_pool_on_one_stream(imitated_gpu, tmp_path):
    runs.train("fast", tmp_path, **CUDA, cuda_graphs=True)
    assert len(imitated_gpu.recorded_in) > 1 and len(set(imitated_gpu.recorded_in)) == 1


class Peak(TorchDispatchMode):
    """The most bytes that operators' results held at one time."""

    most = 0

    def __init__(self):
        super().__init__()
        self._alive = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self._alive.update(one.untyped_storage() for one in tree_flatten(result)[0] if isinstance(one, torch.Tensor))
        self.most = max(self.most, sum(storage.nbytes() for storage in self._alive))
        return result


@modern
def test_an_uncompiled_graph_needs_the_memory_that_batch_size_auto_tries():
    job, peaks = runs.job("mae", global_batch_size=32, batch_size=32, depth=4), []
    for runner in (WholeModel, OneGraph):
        step = backward(job, runner)
        with Peak() as peak:
            step()
        peaks.append(peak.most)
    assert peaks[1] < 1.05 * peaks[0]


def test_the_teacher_stands_still_on_a_skipped_step(gpu):
    job = runs.job("ijepa", **CUDA, ema=[0.5, 0.5])
    with contextlib.closing(job.open_backend()) as backend:
        backend.begin(job.feed, Steps(0, 3))
        backend.step(job.schedule.at(0.5))
        token, before = backend.method.decoder.mask_token.data, backend.weights()
        kept = token.clone()
        token.fill_(torch.inf)
        assert backend.step(job.schedule.at(0.5)).isnan().item()
        token.copy_(kept)
        torch.testing.assert_close(backend.weights(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("capability", "built", "cure"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 sm_120 compute_120", "an older CUDA"),
        ((7, 0), "sm_50 sm_70 sm_90", None),
        ((8, 9), "sm_75 sm_86 sm_90a", None),
        ((12, 0), "sm_70 sm_90", "a newer CUDA"),
        ((12, 0), "sm_70 sm_90 compute_90", None),
        ((9, 4), "gfx90a gfx942", None),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_not_used(capability, built, cure, monkeypatch, caplog):
    answers = {"is_available": True, "get_device_capability": capability, "get_arch_list": built.split()}
    for name, answer in {**answers, "device_count": 1, "get_device_name": "a GPU"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    with caplog.at_level(logging.WARNING):
        assert host_device() == doctor()["device"] == ("cpu" if cure else "cuda")
    if cure:
        assert cure in doctor()["checks"]["cuda"]["advice"] and cure in caplog.text
        with pytest.raises(maskwork.UserError, match=cure):
            host_device("cuda")


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 64, None),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, 64, None),
        ({"cpu.max": "750000 100000\n", "memory.max": "1000000\n"}, 8, 10**6),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4, None),
        ({"memory/memory.limit_in_bytes": "9223372036854771712\n"}, 64, None),
    ],
)
def test_a_containers_limits_count(files, cores, memory, tmp_path, monkeypatch):
    class Pair(Group):
        local_size = 2

    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    assert describe_machine("cuda", Group()).workers(None) == cores - 1
    assert describe_machine("cuda", Pair()).workers(None) == cores // 2 - 1
    assert limits.machine_memory() == (memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


@pytest.mark.parametrize(
    ("said", "explained"),
    [
        ("NCCL error: remote process exited or there was a network error\nncclRemoteError: A call failed", "died"),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)", "died or stopped answering"),
        (
            "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
            "Memory",
        ),
        ("NCCL error in: NCCLUtils.cpp:77, invalid usage\nLast error:\nDuplicate GPU detected", "not.*Duplicate GPU"),
    ],
)
def test_an_nccl_error_is_given_its_own_cause(said, explained):
    with pytest.raises(maskwork.RunFailed, match=explained), explaining_failures():
        raise RuntimeError(said)


def test_the_profile_counts_kernels_and_not_the_annotations_around_them(monkeypatch):
    def event(name, spent, is_annotation=False):
        span, place = SimpleNamespace(elapsed_us=lambda: spent), torch.autograd.DeviceType.CUDA
        return SimpleNamespace(name=name, time_range=span, device_type=place, is_user_annotation=is_annotation)

    events = [event("nvjet_128", 30), event("multi_tensor_apply", 10), event("Optimizer.step#AdamW.step", 12, True)]
    monkeypatch.setattr(
        torch.profiler, "profile", lambda: contextlib.nullcontext(SimpleNamespace(events=lambda: events))
    )
    assert time_by_kind(lambda: None, cuda=True) == {"matrix products": 0.75, "optimiser": 0.25}
