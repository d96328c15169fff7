"""The variational autoencoder and its default networks."""

from pyro_models.vae.autoencoder import VariationalAutoencoder
from pyro_models.vae.networks import Decoder, Encoder

__all__ = ["Decoder", "Encoder", "VariationalAutoencoder"]
