"""One line evaluates a backbone that trains on lightly's views, with no validation loop."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader

import lightning_fk as fk
from tests.ecosystem.runs import Task
from tests.support.dense import ridge
from tests.support.models import make_trainer

pytestmark = pytest.mark.ecosystem


def test_the_scores_at_step_0_are_those_of_scikit_learn_on_the_untrained_backbone():
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms.multi_view_transform import MultiViewTransform

    def loss(task, batch):
        return task.criterion(*(task.projector(task.backbone(x).flatten(1)) for x in batch[0]))

    digits = load_digits()
    images, labels = torch.tensor(digits.images[:200, None]).float(), digits.target[:200]
    views = MultiViewTransform([torch.clone, torch.fliplr])
    pairs = [(views(image), int(label)) for image, label in zip(images, labels, strict=True)]
    dataset = LightlyDataset.from_torch_dataset(Pairs(pairs))
    backbone = nn.Sequential(nn.Conv2d(1, 24, 5), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(4))
    features = copy.deepcopy(backbone).eval()(images).detach().flatten(1).double().numpy()
    projector = SimCLRProjectionHead(24, 32, 16)
    task = Task(loss, backbone=backbone, projector=projector, criterion=NTXentLoss())

    monitor = fk.FeatureKernelMonitor(probe=1024, metrics=["default", "knn_accuracy"])
    make_trainer(monitor, max_epochs=1).fit(task, DataLoader(dataset, 50, shuffle=True))

    for name, classifier in {
        "linear_probe_accuracy": ridge(RidgeClassifier, features, labels),
        "knn_accuracy": KNeighborsClassifier(20, metric="cosine"),
    }.items():
        steps, values = monitor.history.curve("probe", name, "backbone")
        expected = cross_val_score(classifier, features, labels, cv=LeaveOneOut()).mean()
        assert (steps[0], values[0]) == (0, pytest.approx(expected))


class Pairs(list):
    """lightly sets a `transform` on its data set, which a plain list does not allow."""
