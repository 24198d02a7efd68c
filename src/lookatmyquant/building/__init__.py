"""Running a plan or a program, layer by layer."""
