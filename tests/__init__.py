"""A regular package, so that processes which tests start find it before any installed `tests`."""
