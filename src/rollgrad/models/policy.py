"""Prepares `model.name` for training or for evaluation, whether it names files or is a model that the user loaded.

Of the user's model, training changes only what it has to, and evaluation nothing.
"""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rollgrad.config.schema import Config, ModelConfig
from rollgrad.errors import UserError
from rollgrad.models.adapters import (
    active_adapters,
    adapter_configs,
    adapter_layers,
    check_trainable,
    has_adapters,
    unwrapped,
)
from rollgrad.models.loading import load_model, load_on_meta
from rollgrad.models.lora import add_lora
from rollgrad.models.lora_targets import ALL_LINEAR, find_targets, unadapted_experts
from rollgrad.models.origin import Origin, read_origin
from rollgrad.models.patches.attention_interface import all_configs
from rollgrad.models.quantization import is_4bit
from rollgrad.models.text_model import freeze_towers, tower_weights

log = logging.getLogger(__name__)

_KEY = "model.name"
_ADDED = "_rollgrad_lora"  # on a user's model to which a run added LoRA: the `PeftModel` around it, and its settings


@contextmanager
def trainable_model(
    settings: ModelConfig, device: torch.device, seed: int, *, sharded: bool
) -> Iterator[tuple[Any, Origin]]:
    """Loads the model to train, and adds LoRA.

    If the block raises, a model of the user's is as it was. Otherwise it ends in dtypes that run without autocast.
    """
    loaded = _load(settings, device, trainable=True)
    is_users = loaded is settings.name
    before = {weight: (weight.dtype, weight.requires_grad) for weight in loaded.parameters() if is_users}
    was_plain = not has_adapters(loaded)
    model = _with_lora(loaded, settings, seed, is_users)
    try:
        frozen_here = _set_up_towers(model, settings.train_vision)
        trained = _trained_weights(model)
        origin = read_origin(model, settings.name, own_tokenizer=settings.tokenizer is None)
        if not sharded and not has_adapters(model):  # a saved text model has one dtype
            widen({weight for weight in model.parameters() if not weight.requires_grad} - tower_weights(model))
        for config in () if has_adapters(model) or is_users else all_configs(model.config):
            config.dtype = torch.float32
        yield model, origin
    except (Exception, KeyboardInterrupt):  # not GeneratorExit: a trainer that is never closed keeps its training
        if is_users and not sharded:
            if was_plain and model is not loaded:
                model.unload()
                del vars(loaded)[_ADDED]
            for weight, (its_dtype, requires_grad) in before.items():
                weight.data = weight.data.to(its_dtype)
                weight.requires_grad_(requires_grad)
        raise
    if sharded:
        return
    for weight in frozen_here if is_users else ():
        weight.requires_grad_(True)
    if not has_adapters(model):
        widen(tower_weights(model))
        return
    # peft casts the input of an adapter's own layers, so only those may be wider than the rest of the model.
    inside = {weight for layer in adapter_layers(model) for weight in layer.parameters()}
    inside -= {weight for layer in adapter_layers(model) for weight in layer.get_base_layer().parameters()}
    rest = [weight for weight in model.parameters() if weight not in inside and _is_plain(weight)]
    if not inside.issuperset(trained) or (origin.changed and not is_users):
        widen(rest)
    elif not is_users:
        narrowest = min((weight.dtype for weight in rest), key=lambda dtype: dtype.itemsize)
        for weight in rest:
            weight.data = weight.data.to(narrowest)


def policy_settings(config: Config, *, may_adapt_experts: bool = True) -> ModelConfig:
    """`config.model`, with `lora.experts` off where it has to be. It warns if that leaves any experts out."""
    settings, is_served = config.model, config.rollout.engine == "vllm"
    if (lora := settings.lora) is None or not lora.experts or (may_adapt_experts and not is_served):
        return settings
    model = settings.name
    if isinstance(model, str):
        model = load_on_meta(model, _KEY, settings.trust_remote_code)[1]
    is_plain = hasattr(model, "get_output_embeddings") and not has_adapters(model)
    if is_plain and find_targets(model, lora, towers=settings.train_vision).experts:
        reason = "vLLM is sent no adapters for them" if is_served else "this run began without adapters on them"
        log.warning(f"model.lora: the routed experts are not adapted, as {reason}.")
    return settings.model_copy(update={"lora": lora.model_copy(update={"experts": False})})


def frozen_model(settings: ModelConfig, device: torch.device) -> Any:
    """Loads the model to evaluate. It computes what the same weights would in training."""
    model = _load(settings, device, trainable=False)
    return alias(model).requires_grad_(False) if model is settings.name else model


def _load(settings: ModelConfig, device: torch.device, *, trainable: bool) -> Any:
    nf4_on = device if settings.quantize else None
    # The towers are frozen later, once a user's own flags have been noted.
    return load_model(
        settings.name, _KEY, settings.trust_remote_code, trainable=trainable, nf4_on=nf4_on, train_vision=True
    )


def alias(model: Any, device: str | None = None) -> Any:
    """A copy that shares the weights' memory. It can be cast, moved, frozen and sharded, and the model is untouched."""
    kept: dict[int, Any] = {}
    for w in model.parameters():
        is_copied = _is_plain(w) or (device and not is_4bit(w))
        kept[id(w)] = nn.Parameter(w.data.to(device), w.requires_grad) if is_copied else w
    # The user's hooks go on reporting to their own objects. Those, and the activations they keep, may not be copyable.
    for module in model.modules():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values())
        kept |= {id(hook): hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), nn.Module)}
        kept |= {id(x): x.detach() for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(model, kept)


def widen(weights: Iterable[Tensor]) -> None:
    for weight in filter(_is_plain, weights):
        weight.data = weight.data.float()


def _is_plain(weight: Tensor) -> bool:
    """Whether it is not quantized."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1


def _set_up_towers(model: Any, train_vision: bool) -> list[Tensor]:
    """Returns the weights that it froze."""
    towers = tower_weights(model)
    trained = [weight for weight in towers if weight.requires_grad]
    if not train_vision:
        freeze_towers(model)
        return trained
    if not towers:
        raise UserError(f"model.train_vision: {_KEY} has no vision tower. Remove the key.")
    if not trained:
        fix = "Let its adapter's targets name one of their layers" if has_adapters(model) else "Unfreeze them"
        raise UserError(f"model.train_vision: nothing in the towers of {_KEY} can train. {fix}, or remove the key.")
    return []


def _with_lora(model: Any, settings: ModelConfig, seed: int, is_users: bool) -> Any:
    lora = settings.lora
    if not has_adapters(model):
        if lora is None:
            return model
        wrapped = add_lora(model, lora, seed, towers=settings.train_vision)
        if lora.experts and lora.targets == ALL_LINEAR and (kinds := unadapted_experts(wrapped)):
            log.warning(f"model.lora: the routed experts are not adapted, as peft cannot wrap a {kinds[0]}.")
        if is_users:
            vars(model)[_ADDED] = wrapped, lora
        return wrapped
    wrapped, earlier = vars(model).get(_ADDED, (None, None))
    if wrapped is not None and wrapped.peft_config is model.peft_config:  # and not merged since, and replaced
        model = wrapped
        if lora is None or lora.model_copy(update={"experts": earlier.experts}) != earlier:
            raise UserError(
                f"{_KEY} still has the LoRA adapter that an earlier run added, and model.lora is now different. To go "
                "on training that adapter, pass that run's result.model. To start from its weights, pass "
                "result.model.merge_and_unload().requires_grad_(True)."
            )
        log.warning(f"{_KEY} still has the LoRA adapter that an earlier run added. It goes on training as it is.")
    elif lora is not None:
        config = adapter_configs(model)[active_adapters(model)[0]]
        same = (getattr(config, "r", None), getattr(config, "lora_alpha", None)) == (lora.rank, lora.alpha)
        level = logging.INFO if same and not lora.changed("targets") else logging.WARNING
        log.log(level, f"{_KEY} already has an adapter, which goes on training as it is. model.lora is not used.")
    check_trainable(model, _KEY)
    return model


def _trained_weights(model: Any) -> list[Tensor]:
    if getattr(unwrapped(model), "is_quantized", False) and not has_adapters(model):
        raise UserError(
            f"{_KEY} is quantized, so its own weights cannot be trained. Set model.lora={{}}, or use a "
            "checkpoint that is not quantized."
        )
    if trained := [weight for weight in model.parameters() if weight.requires_grad]:
        return trained
    fix = "Load the adapter with is_trainable=True." if has_adapters(model) else "Call model.requires_grad_(True)."
    raise UserError(f"{_KEY}: every weight is frozen. {fix}")
