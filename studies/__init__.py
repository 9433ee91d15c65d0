"""The five methods' claims, put to the test on a model small enough to enumerate. See docs/studies.md."""
