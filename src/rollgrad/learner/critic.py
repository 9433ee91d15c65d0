"""PPO's value function: a linear head on the policy's hidden states, or on those of a separate model."""

from typing import Any

from torch import Tensor, nn

from rollgrad.errors import UserError
from rollgrad.learner.reference_models import AuxiliaryLoader, shares_trained_weights
from rollgrad.models import LanguageModel


class Critic:
    def __init__(self, policy: LanguageModel, model: LanguageModel | None) -> None:
        self.model = model
        self.head = nn.utils.skip_init(nn.Linear, (model or policy).profile.hidden_size, 1, device=policy.device)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def __call__(self, hidden: Tensor) -> Tensor:
        """[tokens]: the values of the hidden states that predict them, which are those of `model` if there is one."""
        return self.head(hidden.float())[:, 0]


def load_critic(source: Any, loader: AuxiliaryLoader) -> Critic:
    """`source` names the separate model, or is None for a value head on the policy."""
    if loader.is_policy(source):
        raise UserError("objective.advantage.critic is the policy itself. Leave it out for a value head on the policy.")
    model = None if source is None else loader.load(source, "objective.advantage.critic", trainable=True)
    if model and shares_trained_weights(model.module, loader.policy):
        raise UserError("objective.advantage.critic shares weights with the policy. Pass a copy.deepcopy of it.")
    return Critic(loader.policy, model)
