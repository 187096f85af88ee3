"""Benches, which display SLM masks and return calibrated camera frames."""
