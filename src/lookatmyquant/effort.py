"""How much time to trade for quality. Standard library only, because `lamq --help` imports it."""

from enum import StrEnum


class Effort(StrEnum):
    fast = "fast"
    default = "default"
    max = "max"
