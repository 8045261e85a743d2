"""Published chat templates against transformers and TRL, and a tuned base model that stops."""

import itertools
import json
import re
from pathlib import Path

import gguf
import llama_cpp
import parity
import pytest
import tokenizer_families as families
import transformers
import trl
from test_tokenizers import trained

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
USUAL = ["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "glm4moe", "deepseekv4_1_flash", "gemma4"]
USUAL += ["qwen2", "glm4_7", "glm5", "mistral_nemo"]
PARAMETERS = {"type": "object", "properties": {"to": {"type": "string", "description": "Where."}}}
TOOL = {"name": "move", "description": "Moves a wagon.", "parameters": PARAMETERS}


def user(content):
    return {"role": "user", "content": content}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def with_call(arguments):
    call = {"type": "function", "id": "call00001"}
    call["function"] = {"name": "move", "arguments": arguments}
    result = {"role": "tool", "tool_call_id": "call00001", "name": "move", "content": "Moved."}
    messages = [user("Move it."), answer("", tool_calls=[call]), result, answer("Done.")]
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


PLAIN = {"messages": [user("Which track? 你好"), answer("Nine."), user("Why?"), answer("Free.")]}
QUICK = {"messages": PLAIN["messages"][:2], "chat_template_kwargs": {"enable_thinking": False}}
ARGUMENTS = {"to": 'the "north" yard'}


def tokenizer_for(name):
    """Each tag of the template is a token, as in the model that it belongs to."""
    template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained("qwen"), bos_token=families.BEGIN, eos_token=families.END
    )
    tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>\s'\"{}]{3,40}>", template))))
    # Records are rendered as on this day.
    date = "{% macro strftime_now(format) %}{{ '2025-01-01' }}{% endmacro %}"
    tokenizer.chat_template = date * ("strftime_now" in template) + template
    return tokenizer


def render(tokenizer, record, **flags):
    """Ids and mask, by TRL's way of calling transformers."""
    messages = record["messages"]
    # These templates take content only in parts.
    if re.search(r"\[0\]\['type'\]|\['content'\]\[0\]\['text'\]", tokenizer.chat_template):
        messages = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    settings = record.get("chat_template_kwargs", {})
    return tokenizer.apply_chat_template(messages, tools=record.get("tools"), **settings, **flags)


@pytest.fixture
def prepare(switchyard, case, tmp_path):
    """For the examples of `records` in turn: each token's text, and whether it is scored."""

    def run(tokenizer, records):
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        (tmp_path / "chat.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
        shown = switchyard(
            *["prepare", case / "job.yaml", "--show", 1, "--model.init=random"],
            *["--data.tokenizer", tmp_path / "tokenizer", "--data.train", tmp_path / "chat.jsonl"],
            *["--training.seq_len", 16384, "--model.config.max_position_embeddings", 16384],
            *["--model.config.vocab_size", len(tokenizer)],
        )
        runs = re.findall(r"^ +(context|scored) +(\d+) +(.*)$", shown, re.MULTILINE)
        text = "".join(json.loads(quoted) for _, _, quoted in runs)
        return text, [int(kind == "scored") for kind, count, _ in runs for _ in range(int(count))]

    return run


def each_template():
    for path in sorted(TEMPLATES.glob("*.jinja")):
        marks = [] if path.stem in USUAL else [pytest.mark.exhaustive]
        yield pytest.param(path.stem, marks=marks)


@pytest.mark.parametrize("name", list(each_template()))
def test_each_template_gives_transformers_tokens(prepare, name):
    tokenizer = tokenizer_for(name)
    ids = render(tokenizer, PLAIN).input_ids
    if name.startswith("glm") and not name.endswith("_training"):  # TRL's copy ends with this too.
        ids.append(tokenizer.convert_tokens_to_ids("<|user|>"))
    text, mask = prepare(tokenizer, [PLAIN])
    assert (text, len(mask)) == (tokenizer.decode(ids), len(ids))
    scored = tokenizer.decode(
        [each for each, is_scored in zip(ids, mask, strict=True) if is_scored]
    )
    assert re.findall(r"Which|Nine\.|Why|Free\.", scored) == ["Nine.", "Free."]


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4"])
def test_tools_and_calls_give_transformers_tokens(prepare, name):
    tokenizer = tokenizer_for(name)
    ids = render(tokenizer, with_call(ARGUMENTS)).input_ids
    text, mask = prepare(tokenizer, [with_call(json.dumps(ARGUMENTS))])
    assert (text, len(mask)) == (tokenizer.decode(ids), len(ids))
    scored = tokenizer.decode(list(itertools.compress(ids, mask)))
    assert re.findall(r"Move|north|Done", scored) == ["north", "Done"]


@pytest.mark.parametrize("name", ["qwen2_5", "gptoss", "llama3_1", "glm4moe"])
def test_scores_what_trls_training_template_marks(prepare, name):
    tokenizer = tokenizer_for(name)
    ours = prepare(tokenizer, [with_call(json.dumps(ARGUMENTS))])
    tokenizer.chat_template = tokenizer_for(f"{name}_training").chat_template
    theirs = render(tokenizer, with_call(ARGUMENTS), return_assistant_tokens_mask=True)
    ids, mask = theirs.input_ids, list(theirs.assistant_masks)
    for at in range(1, len(ids)):  # TRL also scores the line break after an end marker.
        if tokenizer.decode(ids[at - 1 : at + 1]) == "<|im_end|>\n":
            mask[at] = 0
    assert ours == (tokenizer.decode(ids), mask)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507"])
def test_each_round_of_reasoning_is_trls_prompt_and_completion(prepare, name):
    tokenizer = tokenizer_for(name)
    first = [user("Which track?"), answer("Nine.", reasoning_content="Eight is taken.")]
    both = [*first, user("Why?"), answer("<think>\nIt asks again.\n</think>\n\nIt is free.")]
    text, mask = prepare(tokenizer, [{"messages": both}, QUICK])
    size = 0
    for record in [{"messages": first}, {"messages": both}, QUICK]:
        ids = render(tokenizer, record).input_ids
        question = {**record, "messages": record["messages"][:-1]}
        prompt = render(tokenizer, question, add_generation_prompt=True).input_ids
        shared = trl.data_utils.common_prefix_length(prompt, ids)
        start = len(tokenizer.encode(text[: text.rindex(tokenizer.decode(ids))]))
        assert mask[start : start + len(ids)] == [0] * shared + [1] * (len(ids) - shared - 1) + [0]
        size += len(ids)
    assert size == len(mask)


def test_a_base_model_tuned_on_chat_stops(switchyard, tmp_path):
    trained("gpt2").save(str(tmp_path / "mine.json"))
    (tmp_path / "text.txt").write_text("The train is late. " * 100)
    question = [user("Which track?")]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [*question, answer("Nine.")]}))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = {"model_type": "llama", "num_attention_heads": 2, **sizes}
    job = {"training": {"seq_len": 64, "global_batch_size": 1}, "compile": {"enable": False}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    common = [tmp_path / "job.yaml", "--lr_scheduler.warmup_steps=0", "--optimizer.lr=1e-2"]
    switchyard(
        *["train", *common, "--training.steps=1", "--model.config", json.dumps(config)],
        *["--data.tokenizer", tmp_path / "mine.json", "--data.train", tmp_path / "text.txt"],
        *["--job.dump_folder", tmp_path / "base"],
    )
    switchyard(
        *["train", *common, "--training.steps=60", "--model.path", tmp_path / "base/model"],
        *["--data.chat_template=chatml", "--data.train", tmp_path / "chat.jsonl"],
        *["--job.dump_folder", tmp_path / "tuned"],
    )
    folder = tmp_path / "tuned/model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    ids = parity.load(folder).generate(prompt.input_ids, max_new_tokens=30, do_sample=False)
    assert tokenizer.decode(ids[0, prompt.input_ids.size(1) :]) == "Nine.<|im_end|>"
    ours = switchyard("generate", "--model", folder, "--chat", "--prompt", "Which track?")
    assert ours == "Nine.\n"

    flags = ["--format", "gguf:q8_0", "--iters", 0, "--output_dir", tmp_path / "gguf"]
    flags += ["--dataset", tmp_path / "text.txt", "--seqlen", 16, "--nsamples", 8]
    switchyard("quantize", "--model", folder, *flags)
    file = tmp_path / "gguf/model.gguf"
    end_of_turn = gguf.GGUFReader(file).fields["tokenizer.ggml.eot_token_id"].contents()
    assert end_of_turn == ids[0, -1]
    text = tokenizer.decode(prompt.input_ids[0])
    printed = llama_cpp.run("llama-simple", "-m", file, "-n", 30, text).stdout.decode()
    assert printed == text + "Nine.\n"
