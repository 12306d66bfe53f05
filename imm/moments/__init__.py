"""Class moments of the features, and the heads that follow from them."""
