"""Fine-tune a pretrained ResNet-18 on scikit-learn's digits, and watch each stage's features.

Needs the `pretrained` extra, and downloads 45 MB of weights.
"""

import pytorch_lightning as pl
import timm
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset

import lightning_fk as fk


class FineTuner(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(interpolate(images, 32, mode="bilinear").expand(-1, 3, -1, -1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    pl.seed_everything(0, verbose=False)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 8 - 1
    train = DataLoader(TensorDataset(images[:1024], labels[:1024]), 64, shuffle=True)
    val = DataLoader(TensorDataset(images[1024:], labels[1024:]), 256)

    model = FineTuner()
    monitor = fk.FeatureKernelMonitor(layers=["model.layer*"], centered=True)
    trainer = pl.Trainer(callbacks=[monitor], devices=1, max_epochs=3, enable_checkpointing=False)
    (before,) = trainer.validate(model, val, verbose=False)
    trainer.fit(model, train, val)

    print(f"\n{'before':>44}{'after':>8}")
    for name, value in before.items():
        if name.endswith(("accuracy", "effective_rank")):
            print(f"{name:36}{value:8.2f}{trainer.callback_metrics[name]:8.2f}")
    print("\nTo see the curves: tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
