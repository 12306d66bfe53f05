"""What is measured on a task's data, so that later merges need none of it."""
