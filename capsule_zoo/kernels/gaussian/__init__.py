"""The Gaussian sweep: one pass of a routing whose logits are quadratic in the votes."""
