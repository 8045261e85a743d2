"""Perplexity and greedy text against transformers: of a published model, and of each family."""

import json
import shutil
import subprocess
from pathlib import Path
from subprocess import PIPE

import huggingface_hub
import parity
import pytest
import torch
import transformers
from test_text import SEQ, loss_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW = 20


@pytest.fixture(scope="module")
def published():
    try:
        folder = huggingface_hub.snapshot_download(
            PUBLISHED, allow_patterns=["*.json", "*.safetensors"]
        )
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{PUBLISHED} cannot be downloaded: {error}")
    return folder, parity.load(Path(folder)), transformers.AutoTokenizer.from_pretrained(folder)


def greedy(model, prompt):
    """The new tokens, without an end token."""
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=NEW, do_sample=False)
    new = ids[0, len(prompt) :].tolist()
    ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    return new[:-1] if new[-1] in ends else new


def test_a_published_models_perplexity(switchyard, published, tmp_path):
    folder, model, tokenizer = published
    text = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()[:1400]
    (tmp_path / "text.txt").write_text(text)
    flags = ["--dataset", tmp_path / "text.txt", "--seqlen", SEQ, "--json"]
    score = json.loads(switchyard("eval", "--model", folder, *flags))
    ids = [*tokenizer(text).input_ids, model.config.eos_token_id]
    assert score["tokens"] == (len(ids) - 1) // SEQ * SEQ
    assert score["loss"] == pytest.approx(loss_of(model, ids), abs=1e-4)


@pytest.mark.parametrize("chat", [False, True])
def test_a_published_models_greedy_text(switchyard, published, chat):
    folder, model, tokenizer = published
    text = "Translate 'good morning' into Japanese." if chat else "The railway reached the town in"
    prompt = tokenizer(text)
    if chat:
        turns = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
    flags = ["--prompt", text, "--max-new-tokens", NEW, f"--chat={str(chat).lower()}"]
    ours = switchyard("generate", "--model", folder, *flags)
    assert ours == tokenizer.decode(greedy(model, prompt.input_ids)) + "\n"


def spell(ids):
    return "".join(f"<{each}>" for each in ids)


def generate_ids(switchyard, folder, prompt):
    """Through a tokeniser in which each token is its own number."""
    tokens = [spell([each]) for each in range(parity.COMMON["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    flags = ["--prompt", spell(prompt), "--max-new-tokens", NEW]
    text = switchyard("generate", "--model", folder, *flags)
    return [int(token.lstrip("<")) for token in text.split(">")[:-1]]


@pytest.mark.parametrize("family", parity.FAMILIES)
def test_each_familys_greedy_tokens(switchyard, tmp_path, family):
    parity.make_case(tmp_path, family, {}, seed=1)
    prompt = list(range(100, 111))  # Longer than GPT-OSS's window.
    theirs = greedy(parity.load(tmp_path / "start"), prompt)
    assert generate_ids(switchyard, tmp_path / "start", prompt) == theirs


def test_generation_config_names_end_tokens(switchyard, case, tmp_path):
    folder = shutil.copytree(case / "start", tmp_path / "model")
    prompt = [5, 6, 7]
    unstopped = greedy(parity.load(folder), prompt)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, unstopped[6]]}))
    theirs = greedy(parity.load(folder), prompt)
    assert len(theirs) <= 6
    assert generate_ids(switchyard, folder, prompt) == theirs


def test_text_comes_at_once_and_a_closed_pipe_ends_quietly(binary, published):
    flags = ["--model", published[0], "--prompt", "1, 2, 3,", "--max-new-tokens", "8000"]
    with subprocess.Popen([binary, "generate", *flags], stdout=PIPE, stderr=PIPE) as process:
        try:
            assert process.stdout.read(3) == b" 4,"
            assert process.poll() is None
            process.stdout.close()
            assert process.wait(timeout=60) == 0
            assert process.stderr.read() == b""
        finally:
            process.kill()
