"""PPO's value function: a linear head on the policy's hidden states, or on those of a separate model."""

from torch import Tensor, nn

from rollgrad.models import LanguageModel, Prediction
from rollgrad.records import Pack


class Critic(nn.Module):
    def __init__(self, policy: LanguageModel, model: LanguageModel | None) -> None:
        super().__init__()
        self.model = model
        self.trunk = model.module if model else None  # as a child, so that its weights train and are saved
        width = (model or policy).footprint.hidden
        self.head = nn.utils.skip_init(nn.Linear, width, 1, device=policy.device)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, pack: Pack, policy: Prediction) -> Tensor:
        """[tokens]: the value of the state that predicts each token."""
        hidden = (self.model.predict(pack) if self.model else policy).hidden
        return self.head(hidden.float())[:, 0]
