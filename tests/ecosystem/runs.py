"""Short trainings of other people's models. Each takes callbacks, and imports its own package."""

import copy

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from tests.support.models import loader, make_trainer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
TEXTS = [f"{a} {b} {' '.join([a] * n)}" for n, a in enumerate("abcd") for b in "efgh"]
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Task(pl.LightningModule):
    """Holds `parts` as its children, and trains on `loss(self, batch)`."""

    def __init__(self, loss, **parts):
        super().__init__()
        self.loss_of = loss
        for name, part in parts.items():
            setattr(self, name, part)

    def training_step(self, batch):
        return self.loss_of(self, batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=1e-3)


def train(callbacks, make_batch, loss, **parts):
    batches = loader([make_batch() for _ in range(3)], None, collate_fn=lambda batch: batch)
    make_trainer(*callbacks, max_epochs=1).fit(Task(loss, **parts), batches, batches)


def images(size=32):
    return torch.randn(6, 3, size, size), torch.arange(6) % 3


def views():
    return [images()[0], images()[0]], images()[1], ["a.png"] * 6


def sentences():
    mask = (torch.arange(9) < torch.tensor([9, 3, 5, 8, 4, 6])[:, None]).long()
    return {"input_ids": torch.randint(3, 50, (6, 9)) * mask, "attention_mask": mask}


def lightly_method(name, callbacks):
    import torchvision
    from lightly import loss as losses
    from lightly.models import modules

    backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:-1])

    def embed(task, x, suffix=""):
        features = getattr(task, f"backbone{suffix}")(x).flatten(1)
        return getattr(task, f"projector{suffix}")(features)

    def on_two_views(task, batch):
        return task.criterion(*(embed(task, x) for x in batch[0]))

    def against_a_teacher(task, batch):
        (a, b), predict = batch[0], getattr(task, "predictor", lambda z: z)
        return task.criterion(predict(embed(task, a)), embed(task, b, "_momentum").detach())

    def siamese(task, batch):
        a, b = (embed(task, x) for x in batch[0])
        return task.criterion(a.detach(), task.predictor(b)) + task.criterion(
            b.detach(), task.predictor(a)
        )

    def distilled(task, batch):
        teacher = [embed(task, x, "_momentum") for x in batch[0]]
        return task.criterion(teacher, [embed(task, x) for x in batch[0]], epoch=0)

    def clustered(task, batch):
        scores = [task.prototypes(nn.functional.normalize(embed(task, x))) for x in batch[0]]
        return task.criterion(scores, [])

    cosine = losses.NegativeCosineSimilarity()
    loss, criterion, projector, more = {
        "SimCLR": (on_two_views, losses.NTXentLoss(), modules.SimCLRProjectionHead, {}),
        "VICReg": (on_two_views, losses.VICRegLoss(), modules.heads.VICRegProjectionHead, {}),
        "MoCo": (
            against_a_teacher,
            losses.NTXentLoss(memory_bank_size=(32, 16)),
            modules.MoCoProjectionHead,
            {},
        ),
        "BYOL": (
            against_a_teacher,
            cosine,
            modules.BYOLProjectionHead,
            {"predictor": modules.BYOLPredictionHead(16, 24, 16)},
        ),
        "SimSiam": (
            siamese,
            cosine,
            modules.SimSiamProjectionHead,
            {"predictor": modules.SimSiamPredictionHead(16, 24, 16)},
        ),
        "DINO": (
            distilled,
            losses.DINOLoss(16),
            lambda *widths: modules.DINOProjectionHead(*widths[:2], 20, 16),
            {},
        ),
        "SwaV": (
            clustered,
            losses.SwaVLoss(),
            modules.SwaVProjectionHead,
            {"prototypes": modules.SwaVPrototypes(16, 12)},
        ),
    }[name]
    parts = {"backbone": backbone, "projector": projector(512, 64, 16), **more}
    if loss in (against_a_teacher, distilled):
        parts["backbone_momentum"] = copy.deepcopy(backbone).requires_grad_(False)
        parts["projector_momentum"] = projector(512, 64, 16).requires_grad_(False)
    train(callbacks, views, loss, criterion=criterion, **parts)


def lightly_mae(name, callbacks):
    from lightly.models import modules, utils
    from timm.models.vision_transformer import VisionTransformer

    def loss(task, batch):
        x = batch[0][0]
        kept, hidden = utils.random_token_mask((len(x), 17), mask_ratio=0.75)
        encoded = task.decoder.embed(task.backbone.encode(images=x, idx_keep=kept))
        tokens = utils.repeat_token(task.decoder.mask_token, (len(x), 17))
        decoded = task.decoder.decode(utils.set_at_index(tokens, kept, encoded))
        patches = utils.get_at_index(utils.patchify(x, 8), hidden - 1)
        return mse_loss(task.decoder.predict(utils.get_at_index(decoded, hidden)), patches)

    vit = VisionTransformer(32, 8, embed_dim=48, depth=3, num_heads=2)
    decoder = modules.MAEDecoderTIMM(
        16, 8, embed_dim=48, decoder_embed_dim=24, decoder_depth=1, decoder_num_heads=2
    )
    train(
        callbacks, views, loss, backbone=modules.MaskedVisionTransformerTIMM(vit), decoder=decoder
    )


def timm_model(name, callbacks, size=32, **options):
    import timm

    def loss(task, batch):
        return cross_entropy(task.net(batch[0]), batch[1])

    net = timm.create_model(name, **{"num_classes": 3} | options)
    train(callbacks, lambda: images(size), loss, net=net)


def transformer(name, callbacks):
    import transformers

    kind = getattr(transformers, name)
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    small |= {"intermediate_size": 24}
    options = {"vocab_size": 50, "num_labels": 3, "pad_token_id": 0, **small}
    if name.startswith("ViT"):
        options |= {"image_size": 32, "patch_size": 8}
    if name.startswith("T5"):
        options |= {"d_kv": 8, "d_ff": 24, "decoder_start_token_id": 0}
    if name.startswith("Bart"):
        options |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 24}
    if name.startswith("Llama"):
        options |= {"num_key_value_heads": 2}

    def batch():
        inputs = {"pixel_values": images()[0]} if name.startswith("ViT") else sentences()
        is_generative = "Classification" not in name
        if not is_generative:
            return inputs | {"labels": images()[1]}
        return inputs | {"labels": inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)}

    def mean_pooled(task, batch):
        mask = batch["attention_mask"]
        tokens = task.net(batch["input_ids"], mask).last_hidden_state
        means = (tokens * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        return cross_entropy(means @ means.T, torch.arange(6))

    loss = mean_pooled if name == "BertModel" else lambda task, batch: task.net(**batch).loss
    train(callbacks, batch, loss, net=kind(kind.config_class(**options)))


def darts_model(name, callbacks, **options):
    from darts import TimeSeries, models

    values = np.sin(np.arange(80) / 3) + np.random.default_rng(0).normal(size=80) / 5
    series = TimeSeries.from_values(values.astype(np.float32))
    lengths = {"input_chunk_length": 12} | (
        {} if name == "RNNModel" else {"output_chunk_length": 4}
    )
    settings = QUIET | {"callbacks": callbacks}
    model = getattr(models, name)(**lengths, n_epochs=1, pl_trainer_kwargs=settings, **options)
    model.fit(series, val_series=series)


def forecaster(name, callbacks):
    import lightning.pytorch
    import pandas as pd
    import pytorch_forecasting

    values = np.random.default_rng(0).normal(size=90)
    frame = pd.DataFrame({"y": values, "t": np.arange(90) % 30, "id": np.arange(90) // 30})
    is_ragged = name in ("TemporalFusionTransformer", "DeepAR")
    data = pytorch_forecasting.TimeSeriesDataSet(
        frame,
        time_idx="t",
        target="y",
        group_ids=["id"],
        max_encoder_length=8,
        max_prediction_length=4,
        min_prediction_length=1 if is_ragged else 4,
        time_varying_unknown_reals=["y"],
    )
    model = getattr(pytorch_forecasting, name).from_dataset(data, log_interval=-1)
    trainer = lightning.pytorch.Trainer(max_epochs=1, callbacks=callbacks, **QUIET)
    trainer.fit(model, data.to_dataloader(batch_size=16, drop_last=False))


def graph_network(name, callbacks):
    import torch_geometric
    from torch_geometric.data import Data

    def graph():
        edges = torch.randint(30, (2, 90))
        return Data(x=torch.randn(30, 5), edge_index=edges, y=torch.arange(30) % 3)

    def loss(task, data):
        return cross_entropy(task.net(data.x, data.edge_index), data.y)

    train(callbacks, graph, loss, net=getattr(torch_geometric.nn, name)(5, 12, 3, out_channels=3))


def segmenter(name, callbacks):
    import segmentation_models_pytorch

    def loss(task, batch):
        return cross_entropy(task.net(batch[0]), batch[1])

    net = getattr(segmentation_models_pytorch, name)(
        "mobilenet_v2", encoder_weights=None, classes=3
    )
    train(callbacks, lambda: (images()[0], torch.randint(3, (6, 32, 32))), loss, net=net)


def diffusion_model(name, callbacks):
    import diffusers

    def loss(task, batch):
        noise, times = torch.randn_like(batch[0]), torch.randint(1000, (len(batch[0]),))
        return mse_loss(task.net(schedule.add_noise(batch[0], noise, times), times).sample, noise)

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    net = getattr(diffusers, name)(8, block_out_channels=(16, 16), norm_num_groups=4, **blocks)
    schedule = diffusers.DDPMScheduler()
    train(callbacks, lambda: images(8), loss, net=net)


def monai_model(name, callbacks):
    """Its transform has a generator of its own, and its batches are dicts of MetaTensors."""
    from monai import data, transforms
    from monai.networks import nets

    def loss(task, batch):
        return cross_entropy(task.net(batch["image"]), batch["label"])

    noise = transforms.RandGaussianNoised("image", prob=1, std=0.01)
    augment = transforms.Compose([noise]).set_random_state(0)
    samples = [{"image": torch.randn(1, 16, 16), "label": i % 3} for i in range(18)]
    batches = data.DataLoader(data.Dataset(samples, augment), batch_size=6)
    net = getattr(nets, name)(2, 1, 3, init_features=8, growth_rate=4, block_config=(2, 2))
    make_trainer(*callbacks, max_epochs=1).fit(Task(loss, net=net), batches, batches)


def monai_segmenter(name, callbacks, **options):
    from monai.losses import DiceCELoss
    from monai.networks import nets

    def batch():
        return torch.randn(2, 1, 16, 16, 16), torch.randint(3, (2, 1, 16, 16, 16))

    def loss(task, batch):
        return DiceCELoss(to_onehot_y=True, softmax=True)(task.net(batch[0]), batch[1])

    sizes = {"channels": (6, 8, 12), "strides": (2, 2)} if name == "UNet" else {}
    net = getattr(nets, name)(3, in_channels=1, out_channels=3, **sizes, **options)
    train(callbacks, batch, loss, net=net)


def diffusion_transformer(name, callbacks):
    import diffusers

    def loss(task, batch):
        noise, times = torch.randn_like(batch[0]), torch.randint(1000, (len(batch[0]),))
        return mse_loss(task.net(batch[0] + noise, times, batch[1]).sample, noise)

    net = getattr(diffusers, name)(2, 8, 3, num_layers=2, sample_size=8, num_embeds_ada_norm=10)
    train(callbacks, lambda: images(8), loss, net=net)


def speech_model(name, callbacks):
    """Whisper's padding is marked by its labels, and wav2vec's by a mask of the raw samples."""
    import transformers

    def batch():
        text = sentences()
        labels = text["input_ids"].where(text["attention_mask"] > 0, -100)
        if name.startswith("Whisper"):
            return {"input_features": torch.randn(6, 4, 20), "labels": labels}
        mask = text["attention_mask"].repeat_interleave(40, dim=1)
        return {"input_values": torch.randn(6, 360), "attention_mask": mask, "labels": labels}

    options = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "pad_token_id": 0}
    if name.startswith("Whisper"):
        options |= {"num_mel_bins": 4, "max_source_positions": 10, "decoder_attention_heads": 2}
        options |= {"decoder_start_token_id": 1, "bos_token_id": 1, "eos_token_id": 0}
    else:
        options |= {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [10], "layerdrop": 0}
        options |= {"num_hidden_layers": 1, "intermediate_size": 24, "apply_spec_augment": False}
    kind = getattr(transformers, name)
    net = kind(kind.config_class(**options))
    train(callbacks, batch, lambda task, batch: task.net(**batch).loss, net=net)


def slicing_gpt(name, callbacks):
    """A sample has one token more than the model has positions."""
    import transformers

    def loss(task, ids):
        return cross_entropy(task.net(ids[:, :-1]).logits.mT, ids[:, 1:])

    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    train(
        callbacks, lambda: torch.randint(50, (6, 9)), loss, net=getattr(transformers, name)(config)
    )
