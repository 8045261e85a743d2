"""Does vLLM's loader fill every parameter from these folders?

    python vllm_load.py FOLDER...

Runs vLLM's own model constructor and load_weights on the CPU, posing as an H100, over parameters
filled with a sentinel. No kernel runs, nor process_weights_after_loading, so "ok" means only that
names, shapes and methods fit. Widths other than 4 and 8 bits need kernels that are not installed,
so a ModuleNotFoundError is no verdict on the folder. It stubs modules, so a test gives it a process
of its own.
"""

import os
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock

import torch

# vLLM reads these when it is imported. They keep it off the network.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
STUBBED_MODULES = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
    "xgrammar",
    "deep_gemm",
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90",
    "vllm.model_executor.layers.mamba.ops.ssd_chunk_scan",
    "vllm.compilation.backends",
    # These need torchvision.
    "transformers.models.gemma3.image_processing_gemma3",
    "transformers.models.gemma4.image_processing_gemma4",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
)
# What the compiled extension answers on an H100. Constructors look the activations up, but never
# call them.
STUBBED_OPS = {
    "cutlass_scaled_mm_supports_fp8": True,
    "cutlass_scaled_mm_supports_block_fp8": True,
    "cutlass_group_gemm_supported": True,
    "cutlass_scaled_mm_supports_fp4": False,
    "silu_and_mul": None,
    "silu_and_mul_with_clamp": None,
    "gelu_and_mul": None,
    "gelu_tanh_and_mul": None,
}
# vLLM has defaults for these when a checkpoint lacks them.
OPTIONAL = (
    "g_idx",
    "g_idx_sort_indices",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".prob_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
)


@cache
def pose_as_h100(scratch: str) -> None:
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=scratch)
    sys.modules.update({name: MagicMock(__spec__=MagicMock()) for name in STUBBED_MODULES})
    for name, answer in STUBBED_OPS.items():
        setattr(torch.ops._C, name, MagicMock(return_value=answer))
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class H100(NonNvmlCudaPlatform):
        device_type = "cpu"  # Where tensors go; is_cuda() stays true.
        get_device_capability = MagicMock(return_value=DeviceCapability(9, 0))
        get_device_name = MagicMock(return_value="NVIDIA H100 80GB HBM3")
        get_device_total_memory = MagicMock(return_value=80 << 30)
        num_compute_units = MagicMock(return_value=132)

    vllm.platforms.current_platform = H100()
    from vllm.model_executor.models import registry

    # A child process would lack these stubs.
    registry._run_in_subprocess = lambda inspect: inspect()
    from vllm.transformers_utils import processor

    processor.cached_get_image_processor = MagicMock()  # Kimi's is code in its own folder.
    torch.cuda.Stream = torch.cuda.Event = MagicMock  # Shared experts get a stream of their own.


def load(folder: Path, sentinel: int, scratch: str, is_draft: bool) -> torch.nn.Module:
    pose_as_h100(scratch)
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    drafting = {"method": "mtp", "num_speculative_tokens": 1} if is_draft else None
    config = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
        speculative_config=drafting,
    ).create_engine_config()
    wanted = config.speculative_config.draft_model_config if is_draft else config.model_config
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        # The groups depend on the model: a dense one has none for experts.
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel()
        distributed.get_tp_group().device = torch.device("cpu")  # Some loaders repack there.
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, wanted)
        for parameter in model.parameters():
            parameter.untyped_storage().fill_(sentinel)
        loader.load_weights(model, wanted)
    return model


def untouched(model: torch.nn.Module, sentinel: int) -> dict[str, torch.Tensor]:
    """By parameter, a mask of the elements whose every byte is still the sentinel."""
    masks = {}
    for name, parameter in model.named_parameters():
        raw = (
            parameter.data.reshape(-1)
            .view(torch.uint8)
            .view(*parameter.shape, parameter.element_size())
        )
        if (mask := (raw == sentinel).all(-1)).any():
            masks[name] = mask
    return masks


def left_on_purpose(model: torch.nn.Module, name: str, mask: torch.Tensor) -> bool:
    if name.endswith(OPTIONAL):
        return True
    moe = getattr(model.get_submodule(name.rpartition(".")[0]), "moe_config", None)
    if moe is None:
        return False
    if name.endswith(("w13_bias", "w2_bias")) and not moe.has_bias:
        return True
    # Some kernels round the experts' widths up. That padding has a known size, and is the same in
    # every expert.
    used = (
        moe.hidden_dim_unpadded
        * moe.intermediate_size_per_partition_unpadded
        / (moe.hidden_dim * moe.intermediate_size_per_partition)
    )
    return int(mask.sum()) <= round((1 - used) * mask.numel()) and bool((mask == mask[0]).all())


def check_filled(folder: Path, scratch: str, is_draft: bool) -> str:
    # Real weights can equal one sentinel by chance, but not two.
    first = untouched(load(folder, 0x55, scratch, is_draft), 0x55)
    model = load(folder, 0xAA, scratch, is_draft)
    masks = {
        name: mask & first[name] for name, mask in untouched(model, 0xAA).items() if name in first
    }
    unfilled = [
        f"{name} ({mask.sum() / mask.numel():.0%})"
        for name, mask in masks.items()
        if mask.any() and not left_on_purpose(model, name, mask)
    ]
    if unfilled:
        return f"UNFILLED {', '.join(unfilled)}"
    methods = {
        type(m.quant_method).__name__ for m in model.modules() if getattr(m, "quant_method", None)
    }
    return f"ok {len(list(model.parameters()))} parameters; {', '.join(sorted(methods))}"


def verdict(folder: Path, scratch: str, is_draft: bool = False) -> str:
    """Starts with ok, UNFILLED or RAISES. All calls of a process share the folder `scratch`.

    With `is_draft`, it loads the layers for multi-token prediction in place of the model.
    """
    try:
        with redirect_stdout(sys.stderr):
            return check_filled(folder.resolve(strict=True), scratch, is_draft)
    except Exception as error:
        traceback.print_exc()
        return f"RAISES {type(error).__name__}: {' '.join(str(error).split())[:400]}"


def main(folders: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for folder in folders:
            print(f"{folder} => {verdict(Path(folder), scratch)}", flush=True)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
