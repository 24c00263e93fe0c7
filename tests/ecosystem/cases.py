"""Where the features of other people's models are, and hooks that read them by hand."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch

from tests.ecosystem import runs


def real_tokens(features, batch):
    return features[batch["attention_mask"] > 0]


def scored_tokens(features, batch):
    return features[batch["labels"] >= 0]


def last_tokens(features, batch):
    return features[torch.arange(len(features)), batch["attention_mask"].sum(dim=1) - 1]


def real_frames(features, batch):
    return features[batch["attention_mask"][:, ::10] > 0]


def positions(features, batch):
    return features.movedim(1, -1)


def means(features, batch):
    return features.flatten(2).mean(dim=2)


def within_lengths(features, batch):
    return features[torch.arange(features.shape[1]) < batch[0]["decoder_lengths"][:, None]]


class At(NamedTuple):
    """The input of `module`, or if it has a `method`, what that returns."""

    module: str
    to_rows: object = None
    method: str = ""
    label: str = ""  # if it is not logged under the module's own name


class ByHand(pl.Callback, lightning.pytorch.Callback):
    def __init__(self, places):
        self.places, self.rows, self.batch = places, defaultdict(list), None

    def setup(self, trainer, model, stage):
        for name, at in self.places.items():
            module = model.get_submodule(at.module)
            if at.method in ("", "forward"):
                module.register_forward_hook(partial(self.note, name))
            else:
                self.override(name, module, at.method)

    def override(self, name, module, method):
        def noted(module, *args, **kwargs):
            output = getattr(kind, method)(module, *args, **kwargs)
            self.note(name, module, args, output)
            return output

        kind = type(module)
        module.__class__ = type(kind.__name__, (kind,), {method: noted})

    def note(self, name, module, args, output):
        at = self.places[name]
        features = getattr(output, "last_hidden_state", output) if at.method else args[0]
        features = features[-1] if isinstance(features, list) else features
        if self.batch is not None:
            rows = at.to_rows(features, self.batch) if at.to_rows else features
            rows = rows.detach().flatten(end_dim=-2).double()
            if not any(torch.equal(rows, other) for other in self.rows[name]):
                self.rows[name].append(rows)

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.batch = batch

    def on_train_batch_end(self, *_):
        self.batch = None


def case(run, name, head, layers=None, **options):
    places = {"train": At(head) if isinstance(head, str) else head}
    places |= {f"train/{at.label or at.module}": at for at in layers or []}
    label = "-".join([run.__name__, name, *map(str, options.values())])
    return pytest.param(partial(run, name, **options), places, id=label)


RESNET = [At("backbone", means, "forward")]
DEEPEST = At("net.down_layers.3", means, "forward", "net.down_layers")
RETURNED = At("net", method="forward")
CASES = [
    case(runs.lightly_method, "SimCLR", "projector.layers.3", RESNET),
    case(runs.lightly_method, "VICReg", "projector.layers.6", RESNET),
    case(runs.lightly_method, "MoCo", "projector.layers.2", RESNET),
    case(runs.lightly_method, "BYOL", "predictor.layers.3", RESNET),
    case(runs.lightly_method, "SimSiam", "predictor.layers.3", RESNET),
    case(runs.lightly_method, "DINO", "projector.last_layer", RESNET),
    case(runs.lightly_method, "SwaV", "prototypes.heads.0", RESNET),
    case(runs.lightly_mae, "MAE", "decoder.decoder_pred", [At("backbone", method="encode")]),
    case(runs.timm_model, "resnet18", "net.fc"),
    case(runs.timm_model, "resnet18", RETURNED, num_classes=0),
    case(runs.timm_model, "mobilenetv3_small_050", "net.classifier"),
    case(runs.timm_model, "mobilenetv3_small_050", RETURNED, num_classes=0),
    case(runs.timm_model, "convnext_atto", "net.head.fc"),
    case(runs.timm_model, "vit_tiny_patch16_224", "net.head", img_size=32),
    case(runs.timm_model, "vit_tiny_patch16_224", RETURNED, img_size=32, num_classes=0),
    case(runs.timm_model, "deit_tiny_distilled_patch16_224", "net.head", img_size=32),
    case(runs.timm_model, "swin_tiny_patch4_window7_224", "net.head.fc", img_size=64, size=64),
    case(runs.transformer, "BertForSequenceClassification", "net.classifier"),
    case(runs.transformer, "BertModel", At("net", real_tokens, "forward")),
    case(
        runs.transformer,
        "BertForMaskedLM",
        At("net.cls.predictions.decoder", real_tokens),
        [At("net.bert", real_tokens, "forward")],
    ),
    case(runs.transformer, "GPT2LMHeadModel", At("net.lm_head", real_tokens)),
    case(runs.transformer, "LlamaForCausalLM", At("net.lm_head", real_tokens)),
    case(runs.transformer, "LlamaForSequenceClassification", At("net.score", last_tokens)),
    case(runs.transformer, "GPT2ForSequenceClassification", At("net.score", last_tokens)),
    case(runs.transformer, "T5ForConditionalGeneration", At("net.lm_head", scored_tokens)),
    case(runs.transformer, "BartForConditionalGeneration", At("net.lm_head", scored_tokens)),
    case(runs.speech_model, "WhisperForConditionalGeneration", At("net.proj_out", scored_tokens)),
    case(runs.speech_model, "Wav2Vec2ForCTC", At("net.lm_head", real_frames)),
    case(runs.transformer, "ViTForImageClassification", "net.classifier"),
    case(
        runs.darts_model, "TiDEModel", "temporal_decoder.dense.2", [At("decoders", None, "forward")]
    ),
    case(runs.darts_model, "TCNModel", At("res_blocks.1.conv2", positions)),
    case(runs.darts_model, "NHiTSModel", "stacks.2.blocks.0.forecast_linear_layer"),
    case(runs.darts_model, "RNNModel", "V"),
    case(runs.darts_model, "BlockRNNModel", "fc.0"),
    case(runs.darts_model, "TFTModel", "output_layer", add_relative_index=True),
    case(runs.darts_model, "TransformerModel", "decoder"),
    case(runs.darts_model, "TSMixerModel", "fc_out"),
    case(runs.forecaster, "NBeats", "net_blocks.5.theta_f_fc"),
    case(runs.forecaster, "NHiTS", "model.blocks.2.layers.layers.4"),
    case(runs.graph_network, "GIN", "net.convs.2.nn.lins.1"),
    case(runs.graph_network, "GCN", "net.convs.2.lin"),
    case(runs.graph_network, "GAT", "net.convs.2.lin"),
    case(runs.graph_network, "GraphSAGE", "net.convs.2.lin_r"),
    case(runs.segmenter, "Unet", At("net.segmentation_head.0", positions)),
    case(
        runs.segmenter,
        "FPN",
        At("net.segmentation_head.0", positions),
        [At("net.encoder", means, "forward")],
    ),
    case(runs.diffusion_model, "UNet2DModel", At("net.conv_out", positions)),
    case(runs.monai_model, "DenseNet", "net.class_layers.out"),
    case(runs.monai_segmenter, "UNet", At("net.model.2.0.conv", positions), num_res_units=2),
    case(runs.monai_segmenter, "SegResNet", At("net.conv_final.2.conv", positions), [DEEPEST]),
    case(runs.diffusion_transformer, "DiTTransformer2DModel", "net.proj_out_2"),
    case(runs.slicing_gpt, "GPT2LMHeadModel", "net.lm_head"),
]
