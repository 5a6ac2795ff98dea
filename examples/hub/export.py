"""Exports a language model from the Hugging Face hub and tokenises a text, for finetune_hub."""

import argparse
import json
import sys
from pathlib import Path

import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {arguments.text} as UTF-8 text: {error}")
    folder = arguments.folder

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.config.save_pretrained(folder / "config")
    model.config.use_cache = False  # A cache is no tensor, so it cannot be an output.
    model.train()  # Or else the export loses its dropout.
    example = torch.zeros(2, 8, dtype=torch.long)
    program = torch.export.export(model, (example,), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    torch.export.save(program, folder / "model.pt2")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.save_pretrained(folder / "config")
    tokens = tokenizer(text, verbose=False)["input_ids"]
    pieces = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    (folder / "text.json").write_text(json.dumps({"tokens": tokens, "pieces": pieces}))
    print(f"Wrote the model and {len(tokens)} tokens to {folder}")


if __name__ == "__main__":
    main()
