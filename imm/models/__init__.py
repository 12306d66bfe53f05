"""Networks, their output layers and their outputs."""
