"""Each family in each format, in the loaders that serve them.

A folder must load wherever `quantize` has not said, before tuning, that it will not.
"""

import json
import re
import subprocess
from functools import cache

import parity
import pytest
import test_quantized as quantized
import vllm_load

# As at the published 576 and 2,880, groups of 128 do not fit, and vLLM falls back on other kernels.
ODD, EVEN = 192, 128
# Their layers have the names of another family's, so only their default format is tried.
LIKE_ANOTHER = {"mistral", "qwen2", "qwen2_moe", "qwen3_5", "qwen3_5_moe_text", "deepseek_v2"}
LIKE_ANOTHER |= {"deepseek_v32", "glm4_moe_lite", "gemma3_text", "gemma3"}
# With the loaders that do not take them in experts.
SCHEMES = dict.fromkeys(["W8A16", "FP8", "FP8_STATIC", "MXFP4A16"], "")
SCHEMES |= dict.fromkeys(["W8A8", "FP8_BLOCK", "MXFP8", "NVFP4"], "transformers")
SCHEMES |= dict.fromkeys(["W4A8", "FPW8A16"], "vLLM")


def shape_of(family, width):
    """Heads of the sizes that vLLM has kernels for."""
    heads = width // 64
    sizes = dict(hidden_size=width, intermediate_size=width, initializer_range=0.05)
    sizes |= dict(num_attention_heads=heads, num_key_value_heads=heads)
    if "moe_intermediate_size" in parity.FAMILIES[family]:
        sizes["moe_intermediate_size"] = width
    own = parity.FAMILIES[family]
    if "shared_expert_intermediate_size" in own:
        sizes["shared_expert_intermediate_size"] = width
    if "linear_num_key_heads" in own:
        sizes |= dict(linear_num_key_heads=1, linear_num_value_heads=2)
        sizes |= dict(linear_key_head_dim=128, linear_value_head_dim=128)
    if "global_head_dim" in own:
        sizes["global_head_dim"] = 128
    if "index_topk" in own:
        sizes |= dict(index_n_heads=32, index_head_dim=128, index_topk=2048)
    if "kv_lora_rank" not in own:
        return sizes | dict(head_dim=64)
    latent = dict(q_lora_rank=width, kv_lora_rank=512, qk_rope_head_dim=64)
    return sizes | latent | dict(qk_nope_head_dim=128, v_head_dim=128)


@pytest.fixture(scope="module")
def in_vllm(tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("vllm"))
    with quantized.own_process() as call:
        yield lambda folder, *more: call(vllm_load.verdict, folder, scratch, *more)


@pytest.fixture(scope="module")
def elsewhere():
    with quantized.own_process() as call:
        yield call


@pytest.fixture(scope="module")
def subject_of(switchyard, tmp_path_factory):
    @cache
    def make(family, width):
        folder = tmp_path_factory.mktemp(family)
        return quantized.Subject(switchyard, folder, family, shape_of(family, width))

    return make


def round_and_listen(binary, subject, folder, flags):
    """Returns the loaders that it was said not to load in."""
    command = [binary, "quantize", "--model", subject.model, "--dataset", subject.calibration]
    command += ["--seqlen=32", "--nsamples=8", "--eval_nsamples=1", "--recipe=rtn"]
    command += ["--disable_torch_compile", "--output_dir", folder, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"(\w+) will not load", done.stderr))


def expect_in_transformers(subject, folder, elsewhere):
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    if method == "awq":  # Its kernels are not installed; test_quantized.py decodes its tensors.
        return
    if method in ("auto-round", "gptq"):
        theirs = elsewhere(quantized.with_auto_round, folder, subject.tokens)
    else:
        theirs = quantized.log_probabilities(folder, subject.tokens)
    # The loaders compute in 16 bits, and leave the experts' inputs unrounded.
    expected = quantized.divergence(subject.original, theirs).mean()
    assert subject.score(folder)["kl"] == pytest.approx(expected, rel=0.1)


def case(family, width, flags="", unloaded="", *, usual=False):
    marks = [] if usual else [pytest.mark.exhaustive]
    arguments = (family, width, flags.split(), set(unloaded.split()))
    return pytest.param(*arguments, id=f"{family} {width} {flags}".strip(), marks=marks)


def every_case():
    for family in parity.FAMILIES:
        yield case(family, ODD, usual=True)
        if family == "gemma3":  # Loaders rename the layers of its tower.
            yield case(family, EVEN, "--format=llm_compressor")
        if family in LIKE_ANOTHER:
            continue
        yield case(family, EVEN, "--format=llm_compressor", usual=family == "granitemoe")
        if family == "gpt_oss":
            continue
        unloaded = {"mixtral": "SGLang", "minimax_m2": "SGLang vLLM"}.get(family, "")
        for name in ("auto_round", "auto_gptq", "auto_awq"):
            own = "transformers" if family == "kimi_k25" and name != "auto_awq" else unloaded
            yield case(family, EVEN, f"--format={name}", own, usual=family == "granitemoe")
            if family in ("qwen3_moe", "deepseek_v3", "mixtral", "granitemoe", "llama"):
                yield case(family, ODD, f"--format={name}", unloaded)
    for family in ("gpt_oss", "mixtral", "granitemoe"):
        yield case(family, EVEN)
    yield case("gpt_oss", ODD, "--scheme=W4A16", usual=True)
    yield case("gpt_oss", ODD, "--format=auto_round", "vLLM")
    yield case("deepseek_v3", ODD, "--avg_bits=6 --options=W4A16,W8A16,BF16", usual=True)
    for name in ("auto_round", "auto_gptq", "auto_awq"):
        yield case("olmoe", EVEN, f"--format={name} --ignore_layers=0.mlp.experts,1.self_attn")
    for name in ("auto_round", "auto_gptq", "llm_compressor"):
        yield case("qwen3_moe", ODD, f"--format={name} --scheme=W4A16_MIXED --quant_lm_head")
        for family in ("qwen3_5_moe", "gemma4"):
            yield case(
                family, EVEN, f"--format={name} --scheme=W4A16_MIXED --ignore_layers=0.mlp.shared"
            )
    yield case("qwen3_moe", EVEN, "--asym --bits=8", "vLLM SGLang")
    yield case("qwen3_moe", EVEN, "--format=llm_compressor --ignore_layers=experts", "transformers")
    for family in (
        "llama",
        "qwen3_moe",
        "mixtral",
        "olmoe",
        "deepseek_v3",
        "qwen3_5_moe",
        "glm_moe_dsa",
        "minimax_m2",
    ):
        yield case(family, 256, "--format=fp8")
    for scheme, unloaded in SCHEMES.items():
        yield case("qwen3_moe", 256, f"--scheme={scheme}", unloaded, usual=scheme == "FP8_STATIC")
        yield case("llama", 256, f"--scheme={scheme}")


@pytest.mark.parametrize(("family", "width", "flags", "unloaded"), list(every_case()))
def test_a_folder_loads_unless_we_said_otherwise(
    binary, subject_of, in_vllm, elsewhere, tmp_path, family, width, flags, unloaded
):
    subject = subject_of(family, width)
    assert round_and_listen(binary, subject, tmp_path, flags) == unloaded
    said = in_vllm(tmp_path)
    assert said.startswith("ok") == ("vLLM" not in unloaded), said
    if "transformers" in unloaded:
        with pytest.raises((RuntimeError, AssertionError)):
            expect_in_transformers(subject, tmp_path, elsewhere)
    else:
        expect_in_transformers(subject, tmp_path, elsewhere)


def train_briefly(switchyard, subject, folder, **sections):
    """Leaves the run in folder/run."""
    job = {
        "job": {"dump_folder": str(folder / "run")},
        "data": {"train": [str(subject.calibration)]},
        "training": {"steps": 1, "seq_len": 32, "global_batch_size": 2},
        "optimizer": {"lr": 1e-4},
        "compile": {"enable": False},
    }
    (folder / "job.yaml").write_text(json.dumps(job | sections))
    switchyard("train", folder / "job.yaml")


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_model_that_a_job_describes_loads_in_vllm(
    switchyard, subject_of, in_vllm, tmp_path, family
):
    config = parity.COMMON | parity.FAMILIES[family] | shape_of(family, ODD)
    config |= dict(model_type=family, num_hidden_layers=2)
    train_briefly(switchyard, subject_of(family, ODD), tmp_path, model={"config": config})
    said = in_vllm(tmp_path / "run/model")
    assert said.startswith("ok"), said
