"""transformers and peft models, run on packed tokens through their own modules."""

from rollgrad.models.language_model import LanguageModel, Prediction, model_stats
from rollgrad.models.probe import probe

__all__ = ["LanguageModel", "Prediction", "model_stats", "probe"]
