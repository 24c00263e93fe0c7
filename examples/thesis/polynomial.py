"""Example 4.1 and Figure 4.1 of Marshall (2023): the kernel (1 + xz)² on [−1, 1]."""

import torch
from matplotlib.figure import Figure

import lightning_fk as fk

KERNEL = fk.kernels.Polynomial(2)


def true_eigenfunctions(x: torch.Tensor) -> torch.Tensor:
    """Eq. 4.17, with the coefficients as rounded there."""
    return torch.cat([(0.94 + 0.34 * x**2) / 1.06, -x / 0.58, (0.34 - 0.94 * x**2) / 0.28], dim=1)


def main() -> None:
    torch.manual_seed(0)
    grid = torch.linspace(-1, 1, 2001, dtype=torch.float64)[:, None]
    grid = (grid[1:] + grid[:-1]) / 2
    truth = true_eigenfunctions(grid)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    print(f"{'':16}{'eigenvalues':24}RMS distance from eq. 4.17")

    for axes, n in zip([*figure.subplots(1, 2, sharey=True), None], (10, 100, None), strict=True):
        found = fk.mercer(KERNEL, grid if n is None else 2 * torch.rand(n, 1) - 1)
        estimate = found.eigenfunctions(grid)
        estimate = estimate * (estimate * truth).sum(dim=0).sign()
        errors = (estimate - truth).square().mean(dim=0).sqrt()
        label = "an even grid" if n is None else f"n = {n}"
        print(f"{label:14}", *(f"{x:7.3f}" for x in (*found.eigenvalues[:3], *errors)))
        if axes is not None:
            for j, colour in enumerate(("tab:red", "tab:blue", "tab:green")):
                axes.plot(grid, truth[:, j], color=colour, label=f"$u_{j + 1}$")
                axes.plot(grid, estimate[:, j], color=colour, linestyle="--")
            axes.set(title=f"{label}: true (solid) and estimated (dashed)", xlabel="x")
    figure.axes[0].legend()
    figure.savefig("polynomial.png", dpi=90)
    print("Wrote polynomial.png")


if __name__ == "__main__":
    main()
