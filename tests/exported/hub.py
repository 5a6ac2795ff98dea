"""Python's side of hub_test.cpp. It works in the current folder."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers as hf


def tiny():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    size = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = hf.LlamaConfig(vocab_size=256, tie_word_embeddings=True, **size)
    hf.LlamaForCausalLM(config).save_pretrained("tiny")


def train(source, context, rate):
    """Print ten losses under Accelerate, and compare the result with the example's."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    tokens = torch.tensor(json.loads(Path("data/text.json").read_text())["tokens"])
    rows = torch.utils.data.DataLoader(tokens.unfold(0, int(context) + 1, int(context)), 2)
    net = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    adamw = torch.optim.AdamW(net.parameters(), float(rate))
    model, optimizer, loader = accelerator.prepare(net, adamw, rows)
    for _, batch in zip(range(10), loader, strict=False):
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"loss={accelerator.reduce(loss, 'mean').item():.5f}")

    opened, report = hf.AutoModelForCausalLM.from_pretrained("run/model", output_loading_info=True)
    assert not any(report.values()), report
    assert hf.AutoTokenizer.from_pretrained("run/model")("Hello")["input_ids"]
    with torch.no_grad():
        ours, theirs = (one(batch, labels=batch).loss for one in (opened, net))
    assert abs(ours - theirs) < 1e-3, (ours, theirs)
    accelerator.end_training()


def open_adapter(source, context, storage):
    """Print the held-out loss of the base model, and of the example's adapter under PEFT."""
    sys.path.append(os.environ["ACCEL_REFERENCES"])
    import peft
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    tokens = torch.tensor(json.loads(Path("data/text.json").read_text())["tokens"])
    rows = tokens.unfold(0, int(context) + 1, int(context))
    rows = rows[-min(len(rows) // 10, 8) :]
    net = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for layer in net.model.modules():
        if storage == "nf4" and isinstance(layer, torch.nn.Linear):
            packed = quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
            layer.weight.data = dequantize_4bit(*packed)
    print(f"loss={net(rows, labels=rows).loss.item():.5f}")
    adapted = peft.PeftModel.from_pretrained(net, "run/adapter")
    print(f"loss={adapted(rows, labels=rows).loss.item():.5f}")


globals()[sys.argv[1]](*sys.argv[2:])
