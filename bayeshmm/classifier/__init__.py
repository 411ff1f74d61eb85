"""Classification of whole sequences with one HMM per class, as a scikit-learn estimator."""

from bayeshmm.classifier.estimator import Classifier
from bayeshmm.classifier.hybrid import Hybrid
from bayeshmm.classifier.mmi import MMI

__all__ = ["MMI", "Classifier", "Hybrid"]
