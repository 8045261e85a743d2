"""The tokens of fine-tuning records and which are scored, against TRL's SFTTrainer."""

import json
import re

import datasets
import pytest
import transformers
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|im_end|>"
TEMPLATE = (
    "{% if effort is defined %}effort={{ effort }}\n{% endif %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
TOOL = {"name": "look", "parameters": {"type": "object", "properties": {"é": {"type": "number"}}}}
CALL = {"name": "look", "arguments": {"é": 2.0}}


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def sharegpt(*pairs):
    return [{"from": role, "value": content} for role, content in pairs]


CHAT = turns(
    ("system", "Be brief."),
    ("user", "Which track?"),
    ("assistant", "Nine."),
    ("user", "And then?\nEight is taken."),
    ("assistant", "Ten, café side."),
)
TOOL_USE = {
    "messages": [
        CHAT[1],
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        *turns(("tool", "9"), ("assistant", "Nine.")),
    ],
    "tools": json.dumps([{"type": "function", "function": TOOL}]),
}
# Our record, and the same example in a layout of TRL's if it does not read that one.
RECORDS = {
    "messages": ({"messages": CHAT, "chat_template_kwargs": {"effort": "high"}}, None),
    "tools": (TOOL_USE, None),
    "text pair": ({"prompt": "Which track?", "completion": " Nine."}, None),
    "ended pair": ({"prompt": "Which track?", "completion": " Nine." + END}, None),
    "chat pair": ({"prompt": CHAT[:4], "completion": CHAT[4:]}, None),
    "labels": ({"input_ids": [70, 71, 72, 73], "labels": [-100, -100, 72, -100]}, None),
    "mask": ({"input_ids": [70, 71, 72, 73], "assistant_masks": [0, 1, 0, 1]}, None),
    "alpaca": (
        {
            "system": "Be brief.",
            "history": [["Which track?", "Nine."]],
            "instruction": "And then?",
            "input": "Eight is taken.",
            "output": "Ten, café side.",
        },
        {"messages": CHAT},
    ),
    "sharegpt": (
        {
            "conversations": sharegpt(
                ("human", "Which track?"),
                ("function_call", json.dumps(CALL)),
                ("observation", "9"),
                ("gpt", "Nine."),
            ),
            "tools": json.dumps([TOOL]),
        },
        TOOL_USE,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=[END, "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator([json.dumps(RECORDS)], trainer)
    path = tmp_path_factory.mktemp("records")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, eos_token=END, chat_template=TEMPLATE
    ).save_pretrained(path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=330, num_hidden_layers=1, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def runs_of_trl(folder, record):
    """Each run of tokens that are scored or not, as `prepare --show` gives it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = trl.SFTConfig(
        output_dir=str(folder / "out"),
        assistant_only_loss=isinstance(record.get("messages", record.get("prompt")), list),
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        settings,
        train_dataset=datasets.Dataset.from_list([record]),
        processing_class=tokenizer,
    )
    (example,) = trainer.train_dataset
    runs = []
    for token, label in zip(example["input_ids"], example["labels"], strict=True):
        kind = "context" if label == -100 else "scored"
        if not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(token)
    return [(kind, len(ids), tokenizer.decode(ids)) for kind, ids in runs]


@pytest.mark.parametrize("name", RECORDS)
def test_tokens_and_scored_positions_are_those_of_trl(switchyard, folder, tmp_path, name):
    record, for_trl = RECORDS[name]
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    job = {
        "model": {"path": str(folder)},
        "data": {"train": str(tmp_path / "a.jsonl")},
        "training": {"seq_len": 512},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    shown = switchyard("prepare", tmp_path / "job.yaml", "--show", 1)
    lines = re.findall(r'^  (context|scored) +(\d+)  (".*")$', shown, re.MULTILINE)
    ours = [(kind, int(count), json.loads(text)) for kind, count, text in lines]
    assert ours == runs_of_trl(folder, for_trl or record)
