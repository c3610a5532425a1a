"""Settings for where and how a run executes. Few of them change its result."""

from __future__ import annotations

from typing import Literal, Optional, Union

from maskwork.config.schema.values import Blocks, Count, Options, Positive, Precision, Settings, Shares, setting


class RunSettings(Settings):
    """Run folder and logging"""

    output: Optional[str] = setting(None, "the run folder; a new one under runs/ if not given")
    resume: Union[bool, str] = setting(
        False, "continue the run in --output, or start it; a checkpoint may follow", union_mode="left_to_right"
    )
    print_freq: Count = setting(10, "steps between logged lines")
    checkpoint_steps: Optional[Count] = setting(None, "steps between checkpoints")
    saveckp_freq: Optional[Count] = setting(None, "epochs between checkpoints; with neither, every ten minutes")
    keep_checkpoints: int = setting(2, "how many of the newest checkpoints to keep", ge=2)
    eval_every: int = setting(0, "steps between validations (up to ten if not given) or checks; 0 for none", ge=0)
    log: Optional[str] = setting(None, "a file in the run folder that gets a copy of the messages")
    tensorboard: bool = setting(False, "also log to TensorBoard, in the run folder")
    wandb: bool = setting(False, "also log to Weights & Biases")
    wandb_project_name: str = setting("maskwork", "the Weights & Biases project")
    wandb_run_name: Optional[str] = setting(None, "the Weights & Biases run; the run folder's name if not given")


class DeviceSettings(Settings):
    """Hardware"""

    device: Literal["auto", "cpu", "cuda", "ipu", "ipu_model"] = setting(
        "auto", "auto takes IPU hardware, then CUDA, then the CPU"
    )
    precision: Precision = setting(
        "auto",
        "auto trains in the fastest that the device has natively, and predicts in float32 off the IPU; fastest lets a "
        "frozen model use bfloat16 or int8, after a check against float32; --half means float16",
    )
    batch_size: Union[Literal["auto"], Count, None] = setting(
        None, "the micro-batch: samples in one pass through one replica; in training, auto takes the largest that fits"
    )
    num_workers: Optional[int] = setting(None, "loader processes; chosen from the cores if not given", ge=0, le=1024)
    replica: Optional[Count] = setting(None, "copies of the model; by default, processes over the pipeline's devices")
    pipeline: Union[Literal["auto"], Blocks, None] = setting(
        None, "blocks per device (pre-training: the encoder's, then the decoder's on the same devices), or auto"
    )
    ipus: Optional[Count] = setting(None, "devices per replica, for --pipeline auto")

    @property
    def micro_batch(self) -> int | None:
        return None if self.batch_size == "auto" else self.batch_size

    @property
    def on_ipu(self) -> bool:
        return self.device in ("ipu", "ipu_model")


class StepSettings(Settings):
    """A training step"""

    gradient_accumulation_count: Optional[Count] = setting(
        None, "micro-batches per replica and step; with batch_size it overrides global_batch_size"
    )
    masking: Literal["auto", "matmul", "gather"] = setting("auto", "how tokens are picked; auto is matmul on an IPU")
    device_masks: bool = setting(False, "build matmul masking's one-hot matrices on the device, from the indices")
    loss_scale: Positive = setting(
        128.0, "the loss scale in float16. Off the IPU it is dynamic, and starts from 65536 if not given"
    )


class TorchInference(Settings):
    """CPU and CUDA only"""

    attention: Literal["auto", "fused", "matmul"] = setting("auto", "auto takes the faster for the device and length")
    compile: bool = setting(False, "compile the model, from the pixels to its outputs, with torch.compile")
    cuda_graphs: bool = setting(False, "record a micro-batch once and replay it as a CUDA graph; best with --compile")


class TorchSettings(TorchInference):
    """CPU and CUDA only"""

    activation_checkpointing: bool = setting(False, "recompute each block in the backward pass, to save memory")


class IpuInference(Settings):
    """IPU only"""

    device_iterations: Count = setting(1, "steps per call of the device; in training they share one learning rate")
    async_type: Literal["normal", "async", "rebatch"] = setting("normal", "the mode of poptorch.DataLoader")
    rebatched_worker_size: Count = setting(128, "samples that a worker loads at a time, in the asynchronous modes")
    memory_proportion: Shares = setting([0.15], "the share of memory for products' scratch space: one, or one per IPU")
    executable_cache: bool = setting(True, "keep compiled executables under cache_dir")
    compile_only: bool = setting(False, "compile every graph for an offline target, and stop")
    ipu_version: int = setting(2, "the offline target's IPU generation: 1, 2 or 21")
    profile: Optional[str] = setting(None, "a folder for PopVision's profile")
    sharded: bool = setting(False, "run the stages one at a time instead of as a pipeline, to find faults")
    fp_exceptions: bool = setting(False, "stop at a floating-point exception on the device")
    popart_options: Options = setting({}, "raw PopART options, as a YAML mapping")


class IpuSettings(IpuInference):
    """IPU only"""

    use_als: bool = setting(False, "automatic loss scaling, starting from loss_scale")
    stochastic_rounding: bool = setting(True, "round stochastically when training in float16")
    half_partials: bool = setting(True, "accumulate matrix products in float16 when training in float16")
    half_accumulation: bool = setting(False, "accumulate gradients in float16 when training in float16")
    recompute: bool = setting(True, "recompute activations in the backward pass")
    rts: bool = setting(False, "shard the optimiser's state over the replicas")
    optimizer_offchip: bool = setting(False, "keep the optimiser's state in streaming memory")
    ema_every: Count = setting(1, "steps between updates of JEPA's teacher, which happen on the host")
