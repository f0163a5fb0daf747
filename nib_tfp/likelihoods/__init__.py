"""What a model's outputs mean. A new meaning is a subclass of `Likelihood`, in a module that is imported here."""

from nib_tfp.likelihoods.base import Head, Likelihood, named
from nib_tfp.likelihoods.classes import Bernoulli, Categorical, Classifier, class_indices
from nib_tfp.likelihoods.counts import Poisson
from nib_tfp.likelihoods.gaussian import UNKNOWN, Gaussian, Regression
from nib_tfp.likelihoods.mean_variance import MeanVariance
from nib_tfp.likelihoods.reading import by_output, for_each, of, only
