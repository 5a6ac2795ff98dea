"""Python's side of gpt2_test.cpp. It works in the current folder."""

import runpy
import signal
import subprocess
import sys
from pathlib import Path


def download():
    from huggingface_hub import snapshot_download

    prepare = runpy.run_path(Path(__file__).parents[1] / "examples/gpt2/prepare.py")
    snapshot_download(prepare["MODEL"], allow_patterns=prepare["FILES"])


def tiny():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_head=2, n_layer=2)
    GPT2LMHeadModel(config).save_pretrained("data/model")
    torch.randint(50, (900,), dtype=torch.int32).numpy().tofile("data/tokens.bin")


def losses(context):
    import numpy
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = torch.from_numpy(numpy.fromfile("data/tokens.bin", "<i4")).long()
    rows = tokens.unfold(0, int(context) + 1, int(context))
    assert AutoTokenizer.from_pretrained("run/model")("Hello")["input_ids"] == [15496]
    for folder, batch in (("data/model", rows[:4]), ("run/model", rows[-(len(rows) // 20) :])):
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"], report
        with torch.no_grad():
            print(f"loss={model(batch, labels=batch).loss.item()}")
    assert not any(report.values()), report


def interrupt(*command):
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        for line in job.stderr:
            print(line, end="")
            if " 10% " in line:
                job.send_signal(signal.SIGTERM)


globals()[sys.argv[1]](*sys.argv[2:])
