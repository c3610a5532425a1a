"""The optimiser is only a description: the executor does the arithmetic, and keeps the state."""

import torch


class AdamW:
    def __init__(
        self, params, lr=None, betas=None, weight_decay=None, loss_scaling=1.0, max_grad_norm=None, accum_type=None
    ):
        assert betas is None or isinstance(betas, tuple)
        assert accum_type in (None, torch.float16, torch.float32)
        given = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        self.variable = {name for name, value in given.items() if value is not None}
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": 0.01, **{n: given[n] for n in self.variable}}
        self.param_groups = [{**defaults, **group} for group in params]
        self.loss_scaling, self.max_grad_norm, self.accum_type = loss_scaling, max_grad_norm, accum_type
        self.read_state = lambda: None
        self.loaded = None  # waits for setOptimizer

    def rates(self):
        return [{name: group[name] for name in ("lr", "betas", "weight_decay")} for group in self.param_groups]

    def state_dict(self):
        return {"ipu_state": self.read_state(), "ipu_param": self.rates()}

    def load_state_dict(self, state):
        if not {"ipu_state", "ipu_param"} <= state.keys():
            raise RuntimeError("only an IPU optimiser's state can be loaded")
        self.loaded = state["ipu_state"]
        self.param_groups = [{**group, **saved} for group, saved in zip(self.param_groups, state["ipu_param"])]
