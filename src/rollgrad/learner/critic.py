"""PPO's value function: a linear head on the policy's hidden states, or on those of a separate model."""

from torch import Tensor, nn

from rollgrad.models import LanguageModel, Prediction
from rollgrad.records import PackedBatch


class Critic:
    def __init__(self, policy: LanguageModel, model: LanguageModel | None) -> None:
        self.model = model
        self.head = nn.utils.skip_init(nn.Linear, (model or policy).profile.hidden_size, 1, device=policy.device)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def __call__(self, pack: PackedBatch, policy: Prediction) -> Tensor:
        """[tokens]: the value of the state that predicts each token."""
        hidden = (self.model.predict(pack) if self.model else policy).hidden
        return self.head(hidden.float())[:, 0]
