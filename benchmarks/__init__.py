"""Speed measurements. docs/speed.md has the command and the figures."""
