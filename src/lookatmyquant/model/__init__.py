"""A transformers model as pieces and stages, run one layer at a time."""
