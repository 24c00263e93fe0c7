"""Random ReLU features on the circle approach the arc-cosine kernel's spectrum as they widen."""

import math

import torch
from matplotlib.figure import Figure

import lightning_fk as fk

COUNT = 11
DRAWS = 10


def closed_form() -> torch.Tensor:
    """4/π² once, 1/4 twice, and 4/(π²(k² − 1)²) twice for each even k ≥ 2."""
    tail = [4 / (math.pi * (k**2 - 1)) ** 2 for k in range(2, COUNT, 2) for _ in range(2)]
    return torch.tensor([4 / math.pi**2, 1 / 4, 1 / 4, *tail][:COUNT], dtype=torch.float64)


def random_spectrum(circle: torch.Tensor, width: int) -> torch.Tensor:
    """E[relu(wᵀx)·relu(wᵀz)] is half the kernel, hence the 2."""
    features = (circle @ torch.randn(2, width).double()).relu() * math.sqrt(2 / width)
    return fk.mercer(fk.kernels.Linear(), features).eigenvalues[:COUNT]


def main() -> None:
    torch.manual_seed(0)
    angles = torch.arange(256, dtype=torch.float64) * 2 * math.pi / 256
    circle, truth = torch.stack([angles.cos(), angles.sin()], dim=1), closed_form()
    index = range(1, COUNT + 1)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    print(f"Mean relative error of the first {COUNT} eigenvalues, over {DRAWS} draws")

    for width in (16, 64, 256, 1024, 4096):
        spectra = torch.stack([random_spectrum(circle, width) for _ in range(DRAWS)])
        print(f"width {width:<8}{(spectra / truth - 1).abs().mean():9.2%}")
        axes.semilogy(index, spectra.mean(dim=0), marker=".", linewidth=1, label=f"width {width}")
    exact = fk.mercer(fk.kernels.ArcCosine(), circle).eigenvalues[:COUNT]
    print(f"{'ArcCosine':14}{(exact / truth - 1).abs().mean():9.2%}")

    axes.semilogy(index, truth, "ko", fillstyle="none", markersize=9, label="closed form")
    axes.set(xlabel="i", ylabel="$λ_i$", xticks=index, title="Random ReLU features on the circle")
    axes.legend()
    figure.savefig("arc_cosine.png", dpi=90)
    print("Wrote arc_cosine.png")


if __name__ == "__main__":
    main()
