"""The time, memory and disk that a job will take, worked out before it starts."""
