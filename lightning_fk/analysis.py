"""What the directions of a FeatureKernel are, and what the head does with them (Marshall 2023).

The tools take a kernel from `feature_kernel`, from `FeatureKernelMonitor.latest` or from a file.
Most also take features (n, d), which `features_of` collects. `suspect_labels` takes a model. A
NumPy array or a list serves wherever a tensor does.
"""

from lightning_fk._analysis.extraction import features_of
from lightning_fk._analysis.importance import importance, truncated_head
from lightning_fk._analysis.mercer_features import MercerFeatures, excite, extreme_samples
from lightning_fk._analysis.representer import (
    influential_samples,
    norm_path,
    representer_coefficients,
)
from lightning_fk._analysis.suspects import suspect_labels

__all__ = [
    "MercerFeatures",
    "excite",
    "extreme_samples",
    "features_of",
    "importance",
    "influential_samples",
    "norm_path",
    "representer_coefficients",
    "suspect_labels",
    "truncated_head",
]
