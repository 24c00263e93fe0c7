"""How much of a task the strongest and the weakest directions carry (section 4.2.3)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_fk._analysis.mercer_features import checked_count
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.fallback import or_on_cpu
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.rows import Array, as_rows, as_tensor

# Mercer features have mean square 1, so this only settles directions that the rows leave open.
_RIDGE_PER_ROW = 1e-6


class Importance(NamedTuple):
    """Test accuracies from 0 to 1, each (rank,). Entry k − 1 is for k directions."""

    first: Tensor
    last: Tensor
    head: Tensor | None


def importance(
    kernel: FeatureKernel, train: tuple[Array, Array], test: tuple[Array, Array]
) -> Importance:
    """Score a linear classifier on the first and on the last k Mercer features, for every k.

    The classifier is least squares on one-hot targets, with an intercept and a ridge of 10⁻⁶·n
    (eq. 4.22). One factorisation gives all k.

    Args:
        kernel: The kernel whose Mercer features are used.
        train: The features (n, d) and class indices (n,) to fit the classifier on.
        test: The features and class indices to score it on.

    Returns:
        A named tuple of test accuracies from 0 to 1, each a tensor (rank,) whose entry k − 1 is for
            k directions. `first` uses the strongest directions and `last` the weakest. `head` is
            for the model's own `truncated_head`. It is None if the kernel is normalised, or has no
            head with an output for each class (or one output, for two classes).

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.tensor([[3.0, 1.0], [3.0, -1.0], [-3.0, 1.0], [-3.0, -1.0]])
        >>> labelled = features, torch.tensor([0, 0, 1, 1])
        >>> kernel = fk.FeatureKernel.from_features(features)
        >>> found = fk.analysis.importance(kernel, labelled, labelled)
        >>> found.first.tolist(), found.last.tolist()
        ([1.0, 1.0], [0.5, 1.0])
    """
    (train_u, train_y), (test_u, test_y) = (_checked(kernel, *split) for split in (train, test))
    test_u, test_y = test_u.to(train_u.device), test_y.to(train_u.device)
    classes, train_y = train_y.unique(return_inverse=True)
    targets = nn.functional.one_hot(train_y).double()
    mean = train_u.mean(dim=0)

    def curve(order: Tensor) -> Tensor:
        inputs = (train_u - mean)[:, order]
        ridge = _RIDGE_PER_ROW * len(inputs) * torch.eye(len(order)).to(inputs)
        # The leading block of a Cholesky factor is the factor for the leading features.
        factor = or_on_cpu(torch.linalg.cholesky, inputs.T @ inputs + ridge)
        scores = torch.linalg.solve_triangular(factor, (test_u - mean)[:, order].T, upper=False)
        loadings = torch.linalg.solve_triangular(factor, inputs.T @ targets, upper=False)
        return _accuracies(targets.mean(dim=0), scores, loadings, classes, test_y)

    order = torch.arange(kernel.rank)
    head = _head_curve(kernel, test_u, test_y, int(max(classes.max(), test_y.max())) + 1)
    return Importance(curve(order), curve(order.flip(0)), head)


def truncated_head(kernel: FeatureKernel, first: int) -> nn.Linear:
    """Make a head W·VVᵀφ + b that sees only the kernel's first eigenvectors V.

    If the kernel is centred, the features' mean passes through whole.

    Args:
        kernel: A kernel that has a head and is not normalised.
        first: How many eigenvectors to keep.

    Returns:
        A new linear layer, on the device of the kernel's eigenvalues.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features, weight = torch.tensor([[2.0, 0.0], [0.0, 1.0]]), torch.tensor([[3.0, 4.0]])
        >>> kernel = fk.FeatureKernel.from_features(features, weight=weight)
        >>> fk.analysis.truncated_head(kernel, first=1).weight.tolist()
        [[3.0, 0.0]]
    """
    inside = decomposition_of(kernel)
    head = inside.required_head
    if kernel.normalized:
        raise ValueError(
            "The directions of a normalised kernel are not those of the head's input. "
            "Use a kernel with `normalize=False`."
        )
    weight, offset = _around_origin(inside)
    directions = inside.directions[:, : checked_count(kernel, "first", first)]
    weight = weight @ directions @ directions.T
    linear = nn.Linear(kernel.num_features, len(weight), device="meta")
    linear.weight = nn.Parameter(weight.to(head.weight.dtype))
    linear.bias = nn.Parameter((offset - weight @ inside.origin).to(head.weight.dtype))
    return linear


def _head_curve(kernel: FeatureKernel, u: Tensor, labels: Tensor, classes: int) -> Tensor | None:
    inside = decomposition_of(kernel)
    outputs = 0 if inside.head is None or kernel.normalized else len(inside.head.weight)
    if not outputs or classes > max(outputs, 2):
        return None
    weight, offset = _around_origin(inside)
    if outputs == 1:  # The sign of one logit is its comparison with a logit of 0.
        weight, offset = nn.functional.pad(weight, (0, 0, 1, 0)), nn.functional.pad(offset, (1, 0))
    loadings = (weight @ inside.directions * kernel.eigenvalues[: kernel.rank].sqrt()).T
    names = torch.arange(len(offset), device=labels.device)
    return _accuracies(offset.to(u), u.T, loadings.to(u), names, labels)


def _around_origin(inside: Decomposition) -> tuple[Tensor, Tensor]:
    """The head's weight (k, d), and its output (k,) at the kernel's origin, in float64."""
    origin, head = inside.origin, inside.required_head
    weight = head.weight.to(origin)
    return weight, weight @ origin + (0 if head.bias is None else head.bias.to(origin))


def _accuracies(
    offset: Tensor, scores: Tensor, loadings: Tensor, classes: Tensor, labels: Tensor
) -> Tensor:
    """For each k, the accuracy of the logits offset + Σⱼ₌₁ᵏ scoresⱼ ⊗ loadingsⱼ."""
    logits, accuracies = offset.repeat(len(labels), 1), offset.new_zeros(len(scores))
    for k, (score, loading) in enumerate(zip(scores, loadings, strict=True)):
        logits.addr_(score, loading)
        accuracies[k] = (classes[logits.argmax(dim=1)] == labels).double().mean()
    return accuracies


def _checked(kernel: FeatureKernel, features: Array, labels: Array) -> tuple[Tensor, Tensor]:
    rows, labels = as_rows(as_tensor(features)).detach(), as_tensor(labels)
    are_indices = labels.shape == (len(rows),) and not labels.is_floating_point()
    if not are_indices or not len(rows) or labels.min() < 0:
        raise ValueError(
            f"There are {len(rows)} rows, but labels of shape {tuple(labels.shape)} and type "
            f"{labels.dtype}. Give each row a class index from 0 up, and drop rows that have none."
        )
    if not rows.isfinite().all():
        raise ValueError("The features hold NaN or inf. Drop those rows and their labels.")
    return kernel.eigenfunctions(rows), labels.to(rows.device).long()
