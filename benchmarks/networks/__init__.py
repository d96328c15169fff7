"""Bayesian networks beside pgmpy and pyAgrum."""
