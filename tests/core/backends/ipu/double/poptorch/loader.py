"""The asynchronous modes stay in this process, but behave as if they had left it."""

import enum
import itertools
import pickle

import torch

from .hardware import machine

DataLoaderMode = enum.Enum("DataLoaderMode", "Sync Async AsyncRebatched")
SharingStrategy = enum.Enum("SharingStrategy", "SharedMemory FileSystem Fork ForkServer")


class DataLoader:
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        drop_last=True,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        rebatched_worker_size=None,
        **kwargs,
    ):
        options.frozen = True
        instances = options.Distributed.numProcesses
        assert instances == 1 or not auto_distributed_partitioning, "the data would be shared out twice"
        assert set(async_options or {}) <= {"buffer_size", "load_indefinitely", "early_preload", "sharing_strategy"}
        self.mode, self.terminated = mode, False
        self.size = self.worker_size = batch_size * options.micro_batches
        assert len(dataset) % (self.size * instances) == 0
        if mode == DataLoaderMode.AsyncRebatched or (mode == DataLoaderMode.Async and not drop_last and self.size > 1):
            self.worker_size = rebatched_worker_size or self.size
            assert self.size > 1 and self.worker_size <= self.size
        if mode != DataLoaderMode.Sync:
            assert "generator" not in kwargs
            dataset, kwargs, _ = pickle.loads(pickle.dumps((dataset, kwargs, options.values)))
        self._loader = torch.utils.data.DataLoader(dataset, self.worker_size, **kwargs)
        machine.loaders.append(self)

    def __iter__(self):
        return iter(self._loader) if self.mode == DataLoaderMode.Sync else self._through_ring(iter(self._loader))

    def _through_ring(self, pieces):
        """One slot, so that a batch that is kept is overwritten at once."""
        slot = None
        rows = ({name: t[row] for name, t in piece.items()} for piece in pieces for row in range(len(piece["index"])))
        while samples := list(itertools.islice(rows, self.size)):
            batch = {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}
            slot = slot or batch
            for name, tensor in batch.items():
                assert (tensor.shape, tensor.dtype) == (slot[name].shape, slot[name].dtype), "the ring has one shape"
                slot[name].copy_(tensor)
            yield dict(slot)

    def terminate(self):
        self.terminated = True
