"""Downloads GPT-2 and tokenises a text file, into a folder for finetune_gpt2."""

import argparse
import shutil
import sys
from pathlib import Path

import numpy
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

MODEL = "openai-community/gpt2"
FILES = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]


def read_text(path: Path) -> str:
    data = path.read_bytes()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name, or a folder")
    arguments = parser.parse_args()
    try:
        text = read_text(arguments.text)
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {arguments.text} as UTF-8 text: {error}")

    source = Path(arguments.model)
    if not source.is_dir():
        source = Path(snapshot_download(arguments.model, allow_patterns=FILES))
    model = arguments.folder / "model"
    model.mkdir(parents=True, exist_ok=True)
    for pattern in FILES:
        for file in source.glob(pattern):
            shutil.copyfile(file, model / file.name)

    tokens = AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"]
    numpy.array(tokens, "<i4").tofile(arguments.folder / "tokens.bin")
    print(f"Wrote the model and {len(tokens)} tokens to {arguments.folder}")


if __name__ == "__main__":
    main()
