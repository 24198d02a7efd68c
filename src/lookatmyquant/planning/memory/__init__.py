"""What llama.cpp allocates for a file, and the best way to fit one into a machine."""
