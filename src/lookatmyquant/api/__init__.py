"""The verbs. Each checks its input before any slow work."""
