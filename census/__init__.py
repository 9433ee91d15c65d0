"""Trains a tiny model of every architecture in transformers, and compares the step with its own forward."""
