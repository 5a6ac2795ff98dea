"""Small models as their authors wrote them, with random weights.

Each maker returns a model in training mode, and a function from a batch size and a length to its
inputs by name.
"""

import torch
import transformers as hf
from torch import nn

SIZE = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
WORDS = {
    "vocab_size": 37,
    "use_cache": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
MODELS = {}


def model(make):
    MODELS[make.__name__] = make
    return make


def tokens(rows, length):
    return torch.randint(1, 37, (rows, length))


def text(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, -1] = 0
    return {"input_ids": tokens(rows, length), "attention_mask": mask}


def text_pair(rows, length):
    return text(rows, length) | {"decoder_input_ids": tokens(rows, length + 2)}


def images(rows, _):
    return {"pixel_values": torch.randn(rows, 3, 32, 32)}


def series(rows, length):
    return {"x": torch.randn(rows, length, 6)}


@model
def llama():
    config = hf.LlamaConfig(
        **SIZE, **WORDS, num_key_value_heads=1, tie_word_embeddings=True, attention_dropout=0.1
    )
    return hf.LlamaForCausalLM(config), text


GROUPED = SIZE | {"num_attention_heads": 4, "num_key_value_heads": 2}


@model
def grouped_llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, **WORDS)), text


@model
def qwen3():
    words = WORDS | {"vocab_size": 38, "pad_token_id": 20, "tie_word_embeddings": True}
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(**GROUPED, **words, head_dim=6)), text


@model
def phi3():
    return hf.Phi3ForCausalLM(hf.Phi3Config(**GROUPED, **WORDS | {"vocab_size": 38})), text


@model
def albert():
    config = hf.AlbertConfig(**SIZE, vocab_size=38, embedding_size=8)
    return hf.AlbertForMaskedLM(config), text


@model
def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, **WORDS)), text


@model
def gemma2():
    config = hf.Gemma2Config(**SIZE, **WORDS, num_key_value_heads=1, head_dim=8, sliding_window=4)
    return hf.Gemma2ForCausalLM(config), text


@model
def gpt_neox():
    return hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SIZE, **WORDS)), text


@model
def mixtral():
    config = hf.MixtralConfig(**SIZE, **WORDS, num_key_value_heads=1, num_local_experts=4)
    return hf.MixtralForCausalLM(config), text


@model
def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZE, vocab_size=37)), text


@model
def deberta():
    config = hf.DebertaV2Config(
        **SIZE, vocab_size=37, relative_attention=True, pos_att_type=["c2p"]
    )
    return hf.DebertaV2ForTokenClassification(config), text


@model
def t5():
    config = hf.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, **WORDS)
    return hf.T5ForConditionalGeneration(config), text_pair


HALVES = {
    f"{half}_{name}": value
    for half in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
}


@model
def bart():
    return hf.BartForConditionalGeneration(hf.BartConfig(d_model=16, **HALVES, **WORDS)), text_pair


@model
def whisper():
    config = hf.WhisperConfig(
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
        decoder_start_token_id=0,
        **HALVES,
        **WORDS,
    )
    return hf.WhisperForConditionalGeneration(config), lambda rows, length: {
        "input_features": torch.randn(rows, 8, 20),
        "decoder_input_ids": tokens(rows, length),
    }


@model
def wav2vec2():
    config = hf.Wav2Vec2Config(
        **SIZE,
        conv_dim=(8, 8),
        conv_stride=(3, 2),
        conv_kernel=(6, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
        layerdrop=0.0,
    )
    return hf.Wav2Vec2ForCTC(config), lambda rows, length: {
        "input_values": torch.randn(rows, 20 * length)
    }


@model
def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**SIZE, image_size=32, patch_size=8)), images


@model
def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return hf.ResNetForImageClassification(config), images


@model
def convnext():
    config = hf.ConvNextConfig(hidden_sizes=[8, 16], depths=[1, 1], num_stages=2)
    return hf.ConvNextForImageClassification(config), images


@model
def swin():
    config = hf.SwinConfig(
        image_size=32,
        embed_dim=8,
        depths=[2, 2],
        num_heads=[2, 2],
        window_size=2,
        drop_path_rate=0.3,
    )
    return hf.SwinForImageClassification(config), images


@model
def mobilenet():
    config = hf.MobileNetV2Config(image_size=32, depth_multiplier=0.25)
    return hf.MobileNetV2ForImageClassification(config), lambda rows, _: {
        "pixel_values": torch.randn(rows, 3, 64, 64)
    }


class TimedBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(2, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        )
        self.time = nn.Linear(8, outputs)
        self.second = nn.Sequential(
            nn.GroupNorm(2, outputs),
            nn.SiLU(),
            nn.Dropout2d(0.1),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 3, 3, padding=1)
        self.down, self.middle, self.up = TimedBlock(4, 8), TimedBlock(8, 8), TimedBlock(16, 4)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)

    def forward(self, sample, timestep):
        angles = timestep[:, None] * torch.exp(-torch.arange(4.0))
        time = torch.cat([angles.sin(), angles.cos()], 1)
        high = self.down(self.enter(sample), time)
        low = self.middle(nn.functional.avg_pool2d(high, 2), time)
        pixels = low.flatten(2).mT
        low = low + self.attention(pixels, pixels, pixels)[0].mT.reshape(low.shape)
        joined = torch.cat([high, nn.functional.interpolate(low, scale_factor=2)], 1)
        return self.leave(self.up(joined, time))


def noisy_images(rows, length):
    return {"sample": torch.randn(rows, 3, 2 * length, 8), "timestep": torch.randint(100, (rows,))}


@model
def unet():
    return UNet(), noisy_images


@model
def diffusers_unet():
    import diffusers

    net = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        dropout=0.1,
    )
    net.forward = lambda sample, timestep: type(net).forward(
        net, sample, timestep, return_dict=False
    )
    return net, noisy_images


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, dropout=0.2)
        self.gru = nn.GRU(10, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])


@model
def recurrent():
    return Recurrent(), lambda rows, _: series(rows, 5)


class Routed(nn.Module):
    """Each expert gets a number of tokens that depends on the data."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 3)
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        flat = x.flatten(0, 1)
        weight, chosen = self.router(flat).softmax(-1).max(-1)
        result = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == number)
            result.index_add_(0, rows, expert(flat[rows]) * weight[rows, None])
        return result.view(x.shape)


@model
def routed():
    return Routed(), series


class Unusual(nn.Module):
    """Control flow, regions, complex numbers, and buffers that change."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (
            nn.Linear(6, 6),
            nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
        )
        self.norm = nn.BatchNorm1d(6)
        self.instance = nn.InstanceNorm1d(6, track_running_stats=True)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("scale", torch.tensor([0.5]), persistent=False)

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            shift = self.left(x).mean()
        with torch.autocast("cpu", enabled=False):
            x = self.right(x) * self.scale + shift + torch.tensor([1.0, 2, 3, 4, 5, 6])
        x = torch.cond(x[0, 0, 0] > 1, lambda x: self.left(x).sin(), lambda x: x.cos(), (x,))
        x = torch.fft.irfft(torch.fft.rfft(x) * 1j, 6) + self.instance(self.norm(x.mT)).mT
        x = x.masked_fill(x > 9, -torch.inf).clamp(min=-5) / x.shape[1] ** 0.5
        return self.encoder(x)[:, : x.shape[1] // 2], x.argmax(-1)


@model
def unusual():
    return Unusual(), series
