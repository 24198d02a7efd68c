"""llama-quantize's layouts, the tiers that are named after them, and handing a plan to it."""
