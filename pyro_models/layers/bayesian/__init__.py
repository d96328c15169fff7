"""Twins of torch.nn layers with a prior and a variational posterior over their weights."""
