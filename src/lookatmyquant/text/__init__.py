"""Calibration and scoring windows."""
