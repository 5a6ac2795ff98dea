"""Usage: exported_step.py MODEL export|eager|compile|graphs [DEVICE [PRECISION]]

Exports a model of transformers for ../exported_step.cpp, or times its AdamW step under Accelerate.
The model `smollm_lora` has all of SmolLM2-135M's layers, and trains an adapter of PEFT's. The mode
`graphs` is torch.compile with CUDA graphs.
"""

import os
import sys
import time

import torch
import transformers
from common import make_accelerator, median_milliseconds, report
from torch import Tensor, nn


def make_workload(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """Return a model with random weights, and one rank's inputs and targets."""
    torch.manual_seed(0)
    if name.startswith("smollm"):
        llama = transformers.LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=8 if name == "smollm" else 30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
            use_cache=False,
        )
        tokens = torch.randint(llama.vocab_size, (2, 129))
        return transformers.LlamaForCausalLM(llama), tokens[:, :-1].clone(), tokens[:, 1:].flatten()
    if name == "vit_tiny":
        vit = transformers.ViTConfig(
            hidden_size=192, intermediate_size=768, num_attention_heads=3, num_labels=5
        )
        model, images = transformers.ViTForImageClassification(vit), 2
    else:
        resnet = transformers.ResNetConfig(
            layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=5
        )
        model, images = transformers.ResNetForImageClassification(resnet), 4
    return model, torch.randn(images, 3, 224, 224), torch.randint(5, (images,))


def main(name: str, mode: str, device: str = "cpu", precision: str = "no") -> None:
    net, inputs, targets = make_workload(name)
    if mode == "export":
        torch.export.save(
            torch.export.export(net, (inputs,), dynamic_shapes=({0: torch.export.Dim.AUTO},)),
            "model.pt2",
        )
        torch.save((inputs, targets), "batch.pt")
        return
    if name.endswith("lora"):
        sys.path.append(os.environ["ACCEL_REFERENCES"])
        import peft

        net = peft.get_peft_model(net, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    accelerator = make_accelerator(device, precision)
    net.to(accelerator.device)
    inputs, targets = inputs.to(accelerator.device), targets.to(accelerator.device)
    model, optimizer = accelerator.prepare(
        net, torch.optim.AdamW(net.parameters(), 1e-4, fused=True)
    )
    if mode != "eager":
        model = torch.compile(model, mode="reduce-overhead" if mode == "graphs" else "default")
    durations = []

    def step() -> None:
        start = time.perf_counter()
        accelerator.backward(
            nn.functional.cross_entropy(model(inputs).logits.flatten(0, -2), targets)
        )
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)

    report(ms=median_milliseconds(30 if device == "cuda" else 5, step), first_seconds=durations[0])
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
