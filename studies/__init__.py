"""The five methods' claims, put to the test on SmolLM2-135M-Instruct. See docs/studies.md."""
