"""Value types: what a matrix may be restricted to, and how it is stored."""
