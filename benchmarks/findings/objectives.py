"""Losses to train on, and scores to judge a run by. A score is at most 1, and higher is better."""

from collections.abc import Callable
from typing import Any

import torch
from lightly.loss import NTXentLoss, VICRegLoss
from sklearn.linear_model import RidgeClassifier
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.findings.data import Rows, augment

NOISE = 16  # the width of a generator's input


def classification(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def regression(model: nn.Module, batch: Any) -> Tensor:
    return F.mse_loss(model(batch[0])[:, 0], batch[1])


def own_loss(model: nn.Module, batch: Any) -> Tensor:
    return model(**batch).loss


def on_views(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[nn.Module, Any], Tensor]:
    return lambda model, batch: compare(model(augment(batch[0])), model(augment(batch[0])))


def negative_cosine(one: Tensor, other: Tensor) -> Tensor:
    return -F.cosine_similarity(one, other).mean()


simclr, vicreg = on_views(NTXentLoss(0.2)), on_views(VICRegLoss(nu_param=4))


def byol(model: Any, batch: Any) -> Tensor:
    if model.training:
        pairs = zip(model.teacher.parameters(), model.student.parameters(), strict=True)
        for slow, fast in pairs:
            slow.lerp_(fast.detach(), 0.02)
    prediction = model.predictor(model.student(augment(batch[0])))
    return negative_cosine(prediction, model.teacher(augment(batch[0])))


def logistic(verdicts: Tensor, real: bool) -> Tensor:
    return F.softplus(-verdicts if real else verdicts).mean()


def least_squares(verdicts: Tensor, real: bool) -> Tensor:
    return (verdicts - float(real)).square().mean()


def move(states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The environment: a step along one axis of a cube, rewarded for nearness to the centre."""
    axes = torch.eye(states.shape[1])
    states = (states + 0.2 * torch.cat([axes, -axes])[actions]).clamp(-1, 1)
    return states, 1 - states.norm(dim=1)


def policy_gradient(model: nn.Module, batch: Any) -> Tensor:
    states, chances, rewards = batch[0], [], []
    for _ in range(6):
        policy = torch.distributions.Categorical(logits=model(states))
        states, reward = move(states, actions := policy.sample())
        chances.append(policy.log_prob(actions))
        rewards.append(reward)
    returns = torch.stack(rewards).flip(0).cumsum(0).flip(0)
    return -(torch.stack(chances) * (returns - returns.mean(1, keepdim=True))).mean()


def q_learning(model: Any, batch: Any) -> Tensor:
    """Acts ε-greedily from the batch's states, and learns from a sample of the replay buffer."""
    if len(model.replay) % 40 == 0:
        model.target.load_state_dict(model.online.state_dict())
    with torch.no_grad():
        values = model(batch[0])
        explores = torch.rand(len(values), 1) < 0.3
        actions = torch.where(explores, torch.rand_like(values), values).argmax(1)
        model.replay.append((batch[0], actions, *move(batch[0], actions)))
        drawn = [model.replay[i] for i in torch.randint(len(model.replay), (4,))]
        states, actions, after, rewards = map(torch.cat, zip(*drawn, strict=True))
        goals = rewards + 0.9 * model.target(after).amax(1)
    return F.smooth_l1_loss(model(states).gather(1, actions[:, None])[:, 0], goals)


def accuracy(model: nn.Module, rows: Rows) -> float:
    return float((model(rows.inputs).argmax(-1) == rows.labels).float().mean())


def text_accuracy(model: nn.Module, rows: Rows) -> float:
    """Of a model from transformers, on the class or else on the next token."""
    guesses = model(input_ids=rows.inputs, attention_mask=(rows.inputs != 0).long()).logits
    hits = guesses.argmax(-1)
    hits = hits == rows.labels if hits.ndim == 1 else hits[:, :-1] == rows.labels[:, 1:]
    return float(hits.float().mean())


def explained_variance(model: nn.Module, rows: Rows) -> float:
    return float(1 - regression(model, rows) / rows.labels.var())


def linear_evaluation(model: Any, rows: Rows) -> float:
    """Fitted on the backbone's output for views of half of the images, and tested on the rest."""
    body, half = getattr(model, "student", model)[:-1], len(rows.labels) // 2
    (x, y), (test_x, test_y) = (
        (body(augment(inputs.repeat(4, 1, 1, 1))).nan_to_num(0, 0, 0).double(), labels.repeat(4))
        for inputs, labels in (rows.take(slice(half)), rows.take(slice(half, None)))
    )
    scale = x.std() + 1e-12
    return RidgeClassifier(10).fit(x / scale, y).score(test_x / scale, test_y)


def likeness(model: Any, rows: Rows) -> float:
    """One less the relative error in the generated images' second moments."""
    fake = model.generator(torch.randn(len(rows.inputs), NOISE))
    made, real = (x.T @ x for x in (fake, rows.inputs.flatten(1)))
    return float(1 - (made - real).norm() / real.norm())


def mean_reward(model: nn.Module, rows: Rows) -> float:
    states, total = rows.inputs, 0.0
    for _ in range(10):
        states, rewards = move(states, model(states).argmax(1))
        total += float(rewards.mean()) / 10
    return total
