"""Made-up reports and findings, written through `Outputs` as those of a run are."""

import torch

from lightning_fk import FeatureKernel
from lightning_fk._messages import Warner
from lightning_fk._output.curves import Report
from lightning_fk._output.findings import Finding
from lightning_fk._output.history import Record
from lightning_fk._output.outputs import Outputs

# Quotes, spaces, slashes, Markdown, HTML and mathematics.
ODD_NAMES = 'it\'s "a" b', "a/b", "**x** `y` <b>|", r"$\frac_$", "0"
CAUSE = Finding("exploding", ODD_NAMES[3], 20, "Its trace rose 2.5e+06 times. Lower the rate.")
SYMPTOM = Finding("dead_units", ODD_NAMES[0], 30, 30 * "Units died. " + "See above.", "exploding")


def reports(step, value=1.0, layers=("",), blocks=ODD_NAMES):
    """Of training and validation. Each scalar is `value` times a power of 2, as float32 holds."""
    names = "trace", "rankme", "effective_rank", "linear_probe_accuracy", "feature_shift"
    watched = {
        layer: {"num_samples": 8.0} | dict.fromkeys(names, value * 2**place)
        for place, layer in enumerate(layers)
    }
    moved = {block: {"weight_change": value / 2**place} for place, block in enumerate(blocks)}
    kernels = {layer: FeatureKernel.from_features(torch.eye(2)) for layer in layers}
    return [
        Report("fk", "train", step, moved, {}, {}, losses={"train/loss": value}),
        Report("fk", "val", step, watched, kernels, {}, losses={"val/loss": 2 * value}),
    ]


def history_of(values, findings=None, writer=None, resumed=(0, None), **options):
    """Of a run that reports `values` by step, and writes the `findings` that are given by step."""
    outputs = Outputs("fk", record := Record(), lambda: [writer] if writer else [], None, Warner())
    outputs.begin_training(*resumed)
    for step, value in values.items():
        for report in reports(step, value, **options):
            outputs.write(report)
        if step in (findings or {}):
            outputs.write_findings(findings[step], step)
    return record.history("fk", Warner())


def panels(figure):
    return {axes.get_title(): axes for axes in figure.axes}
