"""One update of a copy of the user's Trainer, on another model and other rows.

The copy is of the user's own class, but their constructor is not run: its arguments are unknown
and it may write. The library's constructor sets the machinery up, and the user's attributes are
then copied over, so that whatever they set during or after construction is replayed too.
"""

import copy
import inspect
import re
import tempfile
import threading
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
import transformers

from token_xray._support.process_state import undisturbed
from token_xray._trainers.model_copy import base_model, copy_patches, with_adapters
from token_xray._trainers.replay_arguments import Changes, replay_arguments

WAY_ROUND = "Write a step that builds the trainer around the model it is given, and pass that step."

# Called before the library's constructor, with the copy and the arguments. It may change both.
Prepare = Callable[[Any, dict[str, Any]], None]

# Attributes that belong to one run of a Trainer, so the copy keeps its own.
_MACHINERY = re.compile(
    r"_.*|is_.*|.*_dataset|model|model_wrapped|model_init|args|accelerator|gather_function|state"
    r"|control|callback_handler|optimizer|optimizer_cls_and_kwargs|lr_scheduler|deepspeed"
    r"|place_model_on_device|neftune_.*|hub_model_id|use_apex|use_cpu_amp|amp_dtype|current_flos"
    r"|maybe_activation_offload_context"
)
_RENEWED = ("model", "args", "accelerator", "state", "train_dataset")
_FROM_MODEL_CLASS = {"model_accepts_loss_kwargs", "label_names", "can_return_loss"}
# The rows are prepared already, so these are off while the library's constructor runs.
_PREPARATION = {
    "dataset_kwargs": {"skip_prepare_dataset": True},
    "assistant_only_loss": False,
    "packing": False,
    "padding_free": False,
    "chat_template_path": None,
    "eos_token": None,
    "model_init_kwargs": None,
}
# Accelerate keeps one state per process, so replays must not overlap.
_one_at_a_time = threading.RLock()


class _UpdateDone(BaseException):
    """Leaves train() before a subclass can save or upload the result."""


class _StopAfterOneUpdate(transformers.TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        raise _UpdateDone


def detached(trainer: Any, value: Any, replacements: dict[int, Any] | None = None) -> Any:
    """A deep copy of an attribute, so that a stateful one stays as it was in the original."""
    large = (transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase)
    nearby = [*vars(trainer).values(), *getattr(value, "__dict__", {}).values()]
    shared = [trainer, trainer.model, trainer.train_dataset, trainer.eval_dataset]
    memo = {id(item): item for item in shared + [v for v in nearby if isinstance(v, large)]}
    try:
        return copy.deepcopy(value, memo | (replacements or {}))
    except Exception:
        # A value that holds a lock or an open file cannot be copied, so it is shared.
        return value


def _construct(
    trainer: Any,
    model: Any,
    args: Any,
    dataset: Any,
    prepare: Prepare | None,
    replaced: Collection[str],
) -> tuple[Any, set[str]]:
    library = next(
        cls
        for cls in type(trainer).__mro__
        if cls.__module__.partition(".")[0] in ("transformers", "trl")
    )
    new = object.__new__(type(trainer))
    # The library's constructor may call overrides that need the user's attributes.
    names = [n for n in vars(trainer) if not _MACHINERY.fullmatch(n) and n not in replaced]
    own = {name: detached(trainer, vars(trainer)[name]) for name in names}
    vars(new).update({n: v for n, v in own.items() if not isinstance(v, types.MethodType)})
    new._send_telemetry = lambda: None
    offered = {
        "model": model,
        "args": args,
        "train_dataset": dataset,
        "data_collator": own.get("data_collator"),
        "processing_class": vars(trainer).get("processing_class"),
    }
    if prepare is not None:
        prepare(new, offered)
    initialise = cast(Any, library).__init__
    accepted = inspect.signature(initialise).parameters
    prepared = {name: vars(args)[name] for name in _PREPARATION if name in vars(args)}
    vars(args).update({name: _PREPARATION[name] for name in prepared})
    inherited = dict(vars(new))
    initialise(new, **{name: value for name, value in offered.items() if name in accepted})
    vars(args).update(prepared)
    built = {name for name, value in vars(new).items() if inherited.get(name, new) is not value}
    return new, built


def _copy_attributes(
    trainer: Any, new: Any, built: set[str], same_class: bool, replaced: Collection[str]
) -> None:
    modules = dict(base_model(new.model).named_modules())
    replacements = {
        id(module): modules[name]
        for name, module in base_model(trainer.model).named_modules()
        if name in modules
    }
    replacements |= {id(vars(trainer)[name]): vars(new)[name] for name in _RENEWED}
    replacements.pop(id(None), None)
    replacements[id(trainer)] = new
    for name, value in vars(trainer).items():
        if name in replaced or (name in built and _MACHINERY.fullmatch(name)):
            continue
        if name in _FROM_MODEL_CLASS and not same_class:
            continue
        vars(new)[name] = detached(trainer, value, replacements)
        if "vocab" in name and type(value) is int:
            vars(new)[name] = base_model(new.model).config.get_text_config().vocab_size
    for name, value in vars(trainer.accelerator).items():
        if isinstance(value, types.FunctionType | types.MethodType):
            vars(new.accelerator)[name] = detached(trainer, value, replacements)


def _list_parts_left_out(trainer: Any, changes: Changes) -> None:
    names = [
        type(callback).__name__
        for callback in trainer.callback_handler.callbacks
        if not type(callback).__module__.startswith("transformers.")
    ]
    if names:
        changes.add(
            f"Left out the callbacks {', '.join(names)}",
            "whatever those callbacks do",
            could_leak=True,
        )
    if trainer.optimizer is not None or getattr(trainer, "optimizer_cls_and_kwargs", None):
        changes.add("Made a new optimizer from the arguments", "the optimizer that you passed")


def _step_on_all_trainable(new: Any) -> None:
    """A subclass that picks its optimizer's parameters by name would miss the probe's."""
    create = new.create_optimizer

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        result = create(*args, **kwargs)
        held = {id(p) for group in new.optimizer.param_groups for p in group["params"]}
        missed = [p for p in new.model.parameters() if p.requires_grad and id(p) not in held]
        if missed:
            new.optimizer.add_param_group({"params": missed})
        return result

    new.create_optimizer = create_optimizer


def _guarding(model: Any) -> ExitStack:
    """Stops a replay that reaches the user's real model, before it leaves a gradient there."""
    thread = threading.get_ident()

    def refuse(*_: Any) -> None:
        if threading.get_ident() == thread:
            raise RuntimeError(
                "it used the original model, through a closure or a global variable, in place of "
                "the one that it was given"
            )

    hooks = ExitStack()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            hooks.enter_context(module.register_forward_pre_hook(refuse))
    for parameter in model.parameters():
        if parameter.requires_grad:
            hooks.enter_context(parameter.register_hook(refuse))
    return hooks


def _dataset_like(original: Any, rows: list[Any]) -> Any:
    if not any(cls.__module__.startswith("datasets.") for cls in type(original).__mro__):
        return rows
    import datasets

    dataset = datasets.Dataset.from_list(rows)
    kind = getattr(original, "format", {}).get("type")
    return dataset.with_format(kind) if kind in ("torch", "numpy") else dataset


def _explaining(operation: str, trainer: Any, verb: str, error: Exception) -> RuntimeError:
    return RuntimeError(
        f"{operation}: {type(trainer).__name__} could not be {verb} on the probe "
        f"({type(error).__name__}: {error}). {WAY_ROUND}"
    )


@contextmanager
def rebuilt(
    operation: str,
    trainer: Any,
    model: Any,
    rows: list[Any],
    changes: Changes,
    prepare: Prepare | None = None,
    replaced: Collection[str] = (),
) -> Iterator[Any]:
    """A copy of the trainer with this model and these rows, valid inside the block.

    The attributes named in `replaced` stay as the library's constructor sets them.
    """
    with _one_at_a_time, undisturbed(), tempfile.TemporaryDirectory() as folder:
        original = base_model(trainer.model)
        same_class = type(original) is type(model)
        adapted = with_adapters(operation, trainer.model, model) if same_class else model
        transformers.logging.set_verbosity_error()
        try:
            # Accelerate divides the loss by this. Building an Accelerator overwrites it for all.
            divisor = trainer.accelerator.gradient_accumulation_steps
            args = replay_arguments(trainer.args, folder, changes)
            dataset = _dataset_like(trainer.train_dataset, rows)
            new, built = _construct(trainer, adapted, args, dataset, prepare, replaced)
            _copy_attributes(trainer, new, built, same_class, replaced)
            if new.accelerator.gradient_accumulation_steps != divisor:
                new.accelerator.gradient_accumulation_steps = divisor
                changes.notes.append(
                    f"The accelerator's gradient_accumulation_steps became {divisor} after the "
                    "trainer was built. All Accelerators of a process share that value."
                )
            if same_class:
                copy_patches(original, model, changes)
            else:
                changes.add(
                    f"Replaced {type(original).__name__}", "that model's own code", could_leak=True
                )
        except Exception as error:
            raise _explaining(operation, trainer, "rebuilt", error) from error
        _list_parts_left_out(trainer, changes)
        _step_on_all_trainable(new)
        new.remove_callback(transformers.PrinterCallback)
        new.add_callback(_StopAfterOneUpdate)
        with _guarding(trainer.model):
            yield new


def train_one_update(
    operation: str, new: Any, on_batch: Callable[[Any], Any] = lambda batch: batch
) -> None:
    """Trains a rebuilt trainer until its first update. `on_batch` may replace each micro-batch."""
    step = new.training_step
    new.training_step = lambda model, inputs, *args, **kwargs: step(
        model, on_batch(inputs), *args, **kwargs
    )
    try:
        new.train()
    except _UpdateDone:
        pass
    except Exception as error:
        raise _explaining(operation, new, "replayed", error) from error


def rows_per_update(trainer: Any) -> int:
    args = trainer.args
    ranks = 1 if args.accelerator_config.split_batches else args.world_size
    return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks)
