"""The work of `ladder`: its files, its canary and its folder."""
