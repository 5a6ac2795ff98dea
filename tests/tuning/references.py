"""Records what PEFT, bitsandbytes, torchao and each optimizer's authors compute.

Without arguments it writes references.pt and an adapter into the current folder. With one, it
opens that adapter and writes the model's output to opened.pt.
"""

import copy
import os
import sys
from collections import OrderedDict
from unittest import mock

sys.path.append(os.environ["ACCEL_REFERENCES"])

import peft
import torch
from torch import nn

found = {}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        OrderedDict(
            first=nn.Linear(48, 80),
            norm=nn.LayerNorm(80),
            second=nn.Linear(80, 33),
            bend=nn.Tanh(),
            head=nn.Linear(33, 16),
        )
    )


INPUTS = torch.randn(3, 16, 48, generator=torch.Generator().manual_seed(1))


def record(name, model):
    inputs = INPUTS.clone().requires_grad_()
    output = model(inputs).float()
    output.sin().sum().backward()
    found[f"{name} output"] = output
    found[f"{name} input gradient"] = inputs.grad
    found.update({f"{name} {key}": one.grad for key, one in model.named_parameters()})


def record_adapter():
    config = peft.LoraConfig(
        r=3,
        lora_alpha=5,
        target_modules=["first", "second"],
        rank_pattern={"sec.nd": 7},
        alpha_pattern={"^first": 2.5},
        use_rslora=True,
        modules_to_save=["head", "norm"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(make_model(), config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) / 10
    model.save_pretrained("adapter")
    found["adapted"] = model(INPUTS)
    with model.disable_adapter():
        found["disabled"] = model(INPUTS)
    found.update({f"merged {k}": v for k, v in model.merge_and_unload().state_dict().items()})


def clamp_with_gradient_at_the_bounds(values, min, max=torch.inf):
    """PyTorch 2.14's gives them none, so each row's largest element would never be trained."""
    return torch.where(values < min, min, torch.where(values > max, max, values))


def as_under_cuda_autocast(forward):
    """torchao asks only for CUDA's autocast, and its emulated product must stay in float32."""
    return torch.autocast("cpu", enabled=False)(lambda inputs: forward(inputs.bfloat16()))


def record_formats():
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_quant, quantize_4bit
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig

    for name in ("first", "second"):
        weight = make_model().get_submodule(name).weight.data
        found[f"nf4 {name}"] = dequantize_4bit(
            *quantize_4bit(weight, blocksize=64, quant_type="nf4")
        )
        integers, scales, _ = int8_vectorwise_quant(weight)
        found[f"int8 {name}"] = integers * scales[:, None] / 127

    for bits, dtype in ((8, torch.int8), (4, torch.int4)):
        model = make_model()
        for name in ("first", "second", "head"):
            layer = FakeQuantizedLinear.from_linear(
                model.get_submodule(name),
                IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
                IntxFakeQuantizeConfig(dtype, "per_channel"),
            )
            model.set_submodule(name, layer)
        with mock.patch("torch.clamp", clamp_with_gradient_at_the_bounds):
            record(f"qat{bits}", model)

    model = convert_to_float8_training(
        make_model(),
        module_filter_fn=lambda _, name: name != "head",
        config=Float8LinearConfig(emulate=True),
    )
    for layer in (model.first, model.second):
        layer.forward = as_under_cuda_autocast(layer.forward)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    record("fp8", model)


def record_optimizers():
    import lomo_optim
    import schedulefree

    def loss_at(model, step):
        return model(INPUTS[step % 3]).sin().mean()

    def keep(name, model):
        found.update({f"{name} {key}": one.clone() for key, one in model.state_dict().items()})

    def matrices(model):
        return [weight for weight in model.parameters() if weight.dim() == 2]

    shared = {"weight_decay": 0.1, "warmup_steps": 3, "r": 0.5}
    for name, make in {
        "muon": lambda m: torch.optim.Muon(matrices(m), 0.02),
        "muon rms": lambda m: torch.optim.Muon(
            matrices(m), 0.02, nesterov=False, adjust_lr_fn="match_rms_adamw"
        ),
        "free adamw": lambda m: schedulefree.AdamWScheduleFree(m.parameters(), 0.01, **shared),
        "free sgd": lambda m: schedulefree.SGDScheduleFree(m.parameters(), 0.5, **shared),
    }.items():
        model = make_model()
        optimizer = make(model)
        getattr(optimizer, "train", bool)()
        for step in range(5):
            loss_at(model, step).backward()
            optimizer.step()
            model.zero_grad()
        getattr(optimizer, "eval", bool)()
        keep(name, model)

    for name, kind in (("lomo", lomo_optim.Lomo), ("adalomo", lomo_optim.AdaLomo)):
        model = make_model()
        with mock.patch("torch.Tensor.cuda", copy.copy):
            optimizer = kind(model, 0.05, weight_decay=0.1, clip_grad_value=0.01)
        for step in range(5):
            optimizer.fused_backward(loss_at(model, step), 0.05)
        keep(name, model)


if len(sys.argv) > 1:
    opened = peft.PeftModel.from_pretrained(make_model(), sys.argv[1])
    torch.save({"output": opened(INPUTS).detach()}, "opened.pt")
else:
    torch.save(make_model().state_dict(), "base.pt")
    found["inputs"] = INPUTS
    record_adapter()
    record_formats()
    record_optimizers()
    torch.save({name: tensor.detach() for name, tensor in found.items()}, "references.pt")
