"""Running a plan, layer by layer."""
