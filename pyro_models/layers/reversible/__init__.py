"""Layers with an inverse and a Jacobian, which carry densities along."""
