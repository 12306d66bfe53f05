"""Models and how to call them."""
