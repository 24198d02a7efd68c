"""LookAtMyQuant: the best language-model file that fits a budget."""
