"""Gives the probe what the user did to their model object: adapters and patches."""

import copy
import functools
import types
from typing import Any

import transformers

from token_xray._trainers.replay_arguments import Changes

# A replay sets up again whatever these add to a model.
_LIBRARIES = ("accelerate", "peft", "torch", "transformers", "trl")


def base_model(model: Any) -> Any:
    """The transformers model inside any PEFT, compile or data-parallel wrapper."""
    while not isinstance(model, transformers.PreTrainedModel):
        inner = [getattr(model, name, None) for name in ("_orig_mod", "module")]
        if hasattr(model, "get_base_model"):
            inner.append(model.get_base_model())
        if all(wrapped is None for wrapped in inner):
            break
        model = next(wrapped for wrapped in inner if wrapped is not None)
    return model


def with_adapters(operation: str, original: Any, model: Any) -> Any:
    config = getattr(original, "active_peft_config", None)
    if config is None:
        return model
    if config.is_prompt_learning:
        raise ValueError(
            f"{operation}: PEFT's {type(config).__name__} adds virtual tokens, which have no ids "
            "to trace. Check the trainer without it."
        )
    import peft

    config = copy.deepcopy(config)
    # These name tokens, layers and files of the full model, or copy what the probe has planted.
    for name in ("modules_to_save", "trainable_token_indices", "layers_to_transform"):
        setattr(config, name, None)
    config.layers_pattern = config.layer_replication = config.base_model_name_or_path = None
    config.init_lora_weights, config.ensure_weight_tying = True, False
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adapted = peft.get_peft_model(model, config)
    for parameter in trainable:
        parameter.requires_grad_(True)
    return adapted


def copy_patches(original: Any, model: Any, changes: Changes) -> None:
    """Carries over what was set on the user's model object, and not on its class."""
    if any(vars(module).get("gradient_checkpointing") for module in original.modules()):
        # Later releases of transformers renamed it, and warn about the old name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    model.config.use_cache = getattr(original.config, "use_cache", False)
    patches = dict(vars(original))
    if "_original_forward" in patches:
        patches["forward"] = patches.pop("_original_forward")
    for name, value in patches.items():
        if isinstance(value, types.MethodType) and value.__self__ is original:
            library_made_it = value.__func__.__code__ is getattr(
                getattr(vars(model).get(name), "__func__", None), "__code__", None
            )
            if not library_made_it:
                vars(model)[name] = types.MethodType(value.__func__, model)
        elif name in ("loss_type", "accepts_loss_kwargs") or (
            isinstance(value, types.FunctionType | functools.partial)
        ):
            vars(model)[name] = value
        elif name not in vars(model) and isinstance(value, int | float) and name[0] != "_":
            if not name.startswith("is_"):
                vars(model)[name] = value
    _list_parts_left_out(original, model, changes)


def _is_foreign(code: Any) -> bool:
    module = getattr(code, "__module__", None) or ""
    return module.partition(".")[0] not in _LIBRARIES


def _list_parts_left_out(original: Any, model: Any, changes: Changes) -> None:
    built = {type(module) for module in model.modules()}
    altered = []
    for name, module in original.named_modules():
        code = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        code += module._backward_hooks.values()
        for parameter in module.parameters(recurse=False):
            code += (parameter._backward_hooks or {}).values()
            code += (parameter._post_accumulate_grad_hooks or {}).values()
        if name and "forward" in vars(module):
            code.append(module.forward)
        if type(module) not in built:
            code.append(type(module))
        if any(_is_foreign(getattr(item, "func", item)) for item in code):
            altered.append(name or "the model")
    if altered:
        where = ", ".join(altered[:3]) + (f" and {len(altered) - 3} more" if altered[3:] else "")
        changes.add(
            f"Left out the hooks or replaced code on {where}",
            "hooks and patches inside the model",
            could_leak=True,
        )
