"""Example 4.2 and Figure 4.2 of Marshall (2023): the first Mercer features of networks for XOR."""

import torch
from matplotlib.figure import Figure
from torch import nn

import lightning_fk as fk


def sample(n: int) -> tuple[torch.Tensor, torch.Tensor]:
    points = 20 * torch.rand(n, 2) - 10
    return points, (points.prod(dim=1) < 0).long()


def trained(activation: type[nn.Module], points: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    model = nn.Sequential(
        nn.Linear(2, 10), activation(), nn.Linear(10, 10), activation(), nn.Linear(10, 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(1000):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
    return model.requires_grad_(False)


def main() -> None:
    torch.manual_seed(0)
    (points, labels), (test_points, test_labels) = sample(1000), sample(100)
    ticks = torch.linspace(-10, 10, 200)
    grid = torch.stack(torch.meshgrid(ticks, ticks, indexing="xy"), dim=-1)
    figure = Figure(figsize=(8, 6.4), layout="constrained")
    print(f"{'':6}{'accuracy':>9}{'λ1':>9}{'λ2':>9}   correlation of u1 and u2 with XOR")

    for row, activation in zip(figure.subplots(2, 2), (nn.ReLU, nn.Tanh), strict=True):
        model = trained(activation, points, labels)
        kernel = fk.feature_kernel(model, [points], progress=False)
        mercer = fk.analysis.MercerFeatures(kernel, model, first=2)
        accuracy = (model(test_points).argmax(dim=1) == test_labels).float().mean()
        correlations = torch.cat([labels[None], mercer(points).T]).corrcoef()[0, 1:]
        figures = (f"{x:8.2f}" for x in (*kernel.eigenvalues[:2], *correlations))
        print(f"{activation.__name__:6}{accuracy:9.0%}", *figures)

        for j, (axes, values) in enumerate(zip(row, mercer(grid).unbind(dim=-1), strict=True)):
            peak = values.abs().max()
            image = axes.pcolormesh(ticks, ticks, values, cmap="RdBu_r", vmin=-peak, vmax=peak)
            name = f"{activation.__name__}: $u_{j + 1}$, λ = {kernel.eigenvalues[j]:.4g}"
            axes.set(title=name, aspect="equal", xticks=[-10, 0, 10], yticks=[-10, 0, 10])
            figure.colorbar(image)
    figure.savefig("xor.png", dpi=80)
    print("Wrote xor.png")


if __name__ == "__main__":
    main()
