"""Tables: from files to cells, from cells to values, and from values to a vector of fixed width."""
