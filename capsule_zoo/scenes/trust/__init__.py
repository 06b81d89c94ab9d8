"""How far a map can be trusted: probabilities, unfamiliar pixels, and where to label next."""
