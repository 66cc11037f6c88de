"""From a State to a stock target's settings, a carried curve, or a changed checkpoint."""
