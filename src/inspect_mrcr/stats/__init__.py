"""Estimators, confidence intervals and the sequential test."""
