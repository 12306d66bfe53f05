"""The training loop, and the learners that run through it."""
