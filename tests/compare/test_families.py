"""Every family's training against transformers', on one rank and on several."""

import parity
import pytest

# Between them, each parallelism and each checkpointing mode meets each kind of layer.
ON_FOUR_RANKS = {
    "qwen3_moe": ("selective", {"context": 2, "expert": 4}),
    "deepseek_v3": ("full", {"tensor": 2, "pipeline": 2, "expert": 2}),
    "mixtral": ("memory_budget", {"expert": 4}),
    "olmoe": ("none", {"tensor": 2, "expert": 2}),
    "granitemoe": ("full", {"pipeline": 2, "expert": 2}),
    "gpt_oss": ("full", {"tensor": 2, "context": 2, "expert": 4}),
    "llama": ("selective", {"tensor": 2, "pipeline": 2}),
    "qwen3": ("full", {"context": 2}),
}
ON_TWO_RANKS = {
    "mistral": ("none", {"context": 2}),
    "qwen2": ("full", {"tensor": 2}),
    "qwen2_moe": ("selective", {"tensor": 2, "expert": 2}),
    "qwen3_next": ("full", {"tensor": 2, "expert": 2}),
    "qwen3_5": ("memory_budget", {"pipeline": 2}),
    "qwen3_5_moe": ("selective", {"context": 2, "expert": 2}),
    "qwen3_5_moe_text": ("none", {"expert": 2}),
    "deepseek_v2": ("none", {"expert": 2}),
    "deepseek_v32": ("full", {"context": 2, "expert": 2}),
    "kimi_k25": ("selective", {"pipeline": 2}),
    "glm4_moe": ("memory_budget", {"tensor": 2}),
    "glm4_moe_lite": ("none", {"context": 2}),
    "glm_moe_dsa": ("selective", {"tensor": 2, "expert": 2}),
    "minimax_m2": ("full", {"tensor": 2, "expert": 2}),
    "gemma3_text": ("selective", {"tensor": 2}),
    "gemma3": ("none", {"pipeline": 2}),
    "gemma4": ("full", {"context": 2, "expert": 2}),
}
SHORT = {"original_max_position_embeddings": 16, "factor": 4.0}


def check(binary, folder, runs):
    start = parity.weights_of(parity.load(folder / "start"))
    want = parity.train_reference(folder)
    for ranks, flags in runs:
        launch = parity.launcher(binary, ranks)
        got = parity.train_switchyard(launch, folder, folder / f"out{ranks}", flags)
        agrees, figures = parity.compare(start, want, got)
        assert agrees, f"on {ranks}: {figures}"


@pytest.mark.parametrize("family", parity.FAMILIES)
def test_each_family_agrees(binary, tmp_path, family):
    mode, degrees = (ON_TWO_RANKS | ON_FOUR_RANKS)[family]
    ranks = 4 if family in ON_FOUR_RANKS else 2
    flags = [f"--parallelism.{name}_parallel_degree={size}" for name, size in degrees.items()]
    parity.make_case(tmp_path, family, {}, seed=0)
    check(binary, tmp_path, [(1, []), (ranks, [f"--activation_checkpoint.mode={mode}", *flags])])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"tie_word_embeddings": True, "norm_topk_prob": False, "pad_token_id": 7}),
        (
            "qwen3_moe",
            {
                "num_key_value_heads": 1,
                "moe_intermediate_size": 20,
                "mlp_only_layers": [3],
                "decoder_sparse_step": 2,
                "attention_bias": True,
                "use_sliding_window": True,
                "sliding_window": 9,
                "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, **SHORT},
            },
        ),
        (
            "deepseek_v3",
            {
                "q_lora_rank": None,
                "n_shared_experts": 2,
                "norm_topk_prob": False,
                "attention_bias": True,
                "rope_interleave": False,
                "n_group": 4,
                "topk_group": 2,
                "v_head_dim": 32,
            },
        ),
        (
            "deepseek_v3",
            {"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **SHORT}},
        ),
        ("mixtral", {"sliding_window": 5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("olmoe", {"clip_qkv": 0.8, "norm_topk_prob": True, "attention_bias": True}),
        ("granitemoe", {"tie_word_embeddings": True, "attention_bias": True}),
        (
            "llama",
            {
                "attention_bias": True,
                "mlp_bias": True,
                "rope_scaling": {
                    "rope_type": "llama3",
                    "rope_theta": 50.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    **SHORT,
                },
            },
        ),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 6, "mlp_only_layers": [1]}),
        (
            "qwen3_next",
            {"linear_conv_kernel_dim": 2, "attention_bias": True, "norm_topk_prob": False},
        ),
        (
            "qwen3_5",
            {
                "tie_word_embeddings": True,
                "rope_parameters": {
                    "rope_type": "yarn",
                    "rope_theta": 100.0,
                    "partial_rotary_factor": 0.5,
                    "mrope_section": [3, 3, 2],
                    **SHORT,
                },
            },
        ),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
        ("gemma4", {"attention_k_eq_v": False, "enable_moe_block": False, "attention_bias": True}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_other_settings_agree(binary, tmp_path, family, changes):
    parity.make_case(tmp_path, family, changes, seed=1)
    check(binary, tmp_path, [(1, ["--compile.enable=false"])])


@pytest.mark.parametrize(
    ("family", "split"), [("qwen3_5_moe", "context"), ("glm_moe_dsa", "pipeline")]
)
def test_sequences_that_no_chunk_divides_agree(binary, tmp_path, monkeypatch, family, split):
    monkeypatch.setattr(parity, "SEQ", 148)
    monkeypatch.setattr(parity, "BATCH", 2)
    parity.make_case(tmp_path, family, {"linear_num_key_heads": 3}, seed=2)
    flags = [f"--parallelism.{split}_parallel_degree=2", "--compile.enable=false"]
    check(binary, tmp_path, [(2, flags)])


def test_gpt_oss_agrees_where_its_experts_clamp(binary, tmp_path):
    parity.make_case(tmp_path, "gpt_oss", {"num_hidden_layers": 2}, seed=2)
    model = parity.load(tmp_path / "start")
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj_bias.data.normal_(0, 7)
    model.save_pretrained(tmp_path / "start")
    check(binary, tmp_path, [(1, [])])
