"""Any network of Bayesian layers as a model, a guide and a predictor."""

from pyro_models.bayesian_neural_network.network import BayesianNeuralNetwork
from pyro_models.bayesian_neural_network.summaries import ClassPrediction, Prediction

__all__ = ["BayesianNeuralNetwork", "ClassPrediction", "Prediction"]
