"""The networks of both halves."""

from collections import OrderedDict
from copy import deepcopy
from itertools import pairwise
from typing import Any

import timm
import torch
import transformers
from lightly.models.modules.heads import (
    BYOLPredictionHead,
    SimCLRProjectionHead,
    VICRegProjectionHead,
)
from peft import LoraConfig, get_peft_model
from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn
from torchvision.ops import MLP, Conv2dNormActivation

from benchmarks.findings.data import MINILM, passages
from benchmarks.findings.objectives import NOISE


def network(blocks: list[nn.Module], head: nn.Module, flat: bool = False) -> nn.Sequential:
    parts = {"flatten": nn.Flatten()} if flat else {}
    return nn.Sequential(OrderedDict(**parts, body=nn.Sequential(*blocks), head=head))


def dense(*widths: int, act: type[nn.Module] = nn.ReLU, dropout: float = 0) -> list[nn.Module]:
    return [
        nn.Sequential(nn.Linear(*pair), act(), nn.Dropout(dropout)) for pair in pairwise(widths)
    ]


def convolutions(*widths: int) -> list[nn.Module]:
    return [Conv2dNormActivation(*pair, stride=2, inplace=False) for pair in pairwise(widths)]


def mlp(outputs: int = 10, dropout: float = 0) -> nn.Module:
    return network(dense(196, 128, 128, 64, dropout=dropout), nn.Linear(64, outputs), flat=True)


def torchvision_mlp(outputs: int = 10, dropout: float = 0) -> nn.Module:
    layers = list(MLP(64, [200, 96, outputs], dropout=dropout))[:-1]
    return nn.Sequential(nn.Flatten(), *layers)


def cnn(outputs: int = 10, dropout: float = 0) -> nn.Module:
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout))
    return network([*convolutions(1, 16, 32, 64), pool], nn.Linear(64, outputs))


def small_resnet(outputs: int = 10, dropout: float = 0) -> nn.Module:
    sizes = {"channels": (16, 16, 24, 48), "stem_type": "deep", "stem_width": 8}
    return ResNet(BasicBlock, (1, 1, 1, 1), outputs, in_chans=1, drop_rate=dropout, **sizes)


class CharacterModel(nn.Module):
    def __init__(self, dropout: float = 0) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, 48), nn.Embedding(24, 48)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(48, 2, 96, dropout, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(48), nn.Linear(48, 128)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def llama(dropout: float = 0) -> nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=128, num_hidden_layers=3, attention_dropout=dropout, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def gpt2() -> nn.Module:
    config = transformers.GPT2Config(vocab_size=128, n_positions=24, n_embd=40, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def dense_siamese() -> nn.Module:
    return network(dense(196, 192, 64), SimCLRProjectionHead(64, 64, 32), flat=True)


def convolutional_siamese() -> nn.Module:
    blocks = [*convolutions(1, 12, 24), nn.Sequential(nn.Flatten(), *dense(216, 40))]
    return network(blocks, VICRegProjectionHead(40, 96, 48, num_layers=2))


def with_teacher(student: nn.Module, width: int) -> nn.Module:
    teacher, predictor = (
        deepcopy(student).requires_grad_(False),
        BYOLPredictionHead(width, 64, width),
    )
    return nn.ModuleDict({"student": student, "predictor": predictor, "teacher": teacher})


def text_classifier(name: str) -> Any:
    """The first two blocks of a pretrained model, and the embeddings of the tokens that occur."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=4, num_hidden_layers=2, pad_token_id=0
    )
    kept = model.get_input_embeddings().weight.detach()[passages(name)[1]]
    model.set_input_embeddings(nn.Embedding.from_pretrained(kept, freeze=False, padding_idx=0))
    return model


def with_lora(model: nn.Module, **settings: Any) -> nn.Module:
    return get_peft_model(model, LoraConfig(**settings))


def resnet18() -> nn.Module:
    """The first three stages of the pretrained model."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1)
    model.layer4, model.fc = nn.Identity(), nn.Linear(256, 10)
    return model


class MeanPooled(nn.Module):
    """A head on the mean of an encoder's tokens, which leaves the encoder's pooler unused."""

    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.encoder(inputs).last_hidden_state.mean(1))


def pooled_minilm() -> nn.Module:
    return MeanPooled(text_classifier(MINILM).bert, 4)


def pooled_vit() -> nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    shape = {"image_size": 28, "patch_size": 14, "num_channels": 1, "num_hidden_layers": 2}
    return MeanPooled(transformers.ViTModel(transformers.ViTConfig(**sizes, **shape)), 10)


def gan(pixels: int, width: int) -> nn.Module:
    generator = MLP(NOISE, [width, width, pixels], nn.BatchNorm1d)
    critic = network(dense(pixels, width, width, act=nn.LeakyReLU), nn.Linear(width, 1))
    return nn.ModuleDict({"generator": generator, "critic": critic})


def agent(axes: int, width: int, act: type[nn.Module]) -> nn.Module:
    return network(dense(axes, width, width, act=act), nn.Linear(width, 2 * axes))


class QNetworks(nn.Module):
    """The target network is a plain copy, which still requires gradients."""

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.online, self.target = online, deepcopy(online)
        self.replay: list[tuple[Tensor, ...]] = []

    def forward(self, states: Tensor) -> Tensor:
        return self.online(states)


class WithoutGradient(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self.block(*args, **kwargs)
