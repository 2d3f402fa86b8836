"""Torch models as stages of Spark ML: `TorchModel` and `TorchEstimator`. May import `scoring` and `distributors`."""

from .estimator import TorchEstimator
from .model import TorchModel

__all__ = ["TorchEstimator", "TorchModel"]
# A saved stage names its class by this, so it has to stay the same whatever file the class is in.
TorchEstimator.__module__ = TorchModel.__module__ = __name__
