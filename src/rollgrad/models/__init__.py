"""transformers and peft models, run on packed tokens through their own modules."""

from rollgrad.models.language_model import LanguageModel, Prediction
from rollgrad.models.probe import probe

__all__ = ["LanguageModel", "Prediction", "probe"]
