"""What happens to one task: the paper's learners, the other published methods, the controls and auto."""
