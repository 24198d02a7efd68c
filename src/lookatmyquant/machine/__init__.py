"""Where work runs and what it may use: devices, memory, disk and other machines."""
