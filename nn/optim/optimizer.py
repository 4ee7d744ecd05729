"""The base of all optimizers."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, NoReturn, TypedDict

import numpy as np

from ag.backend import Trainable, cell, critical, explain_in_class
from nn.core import hints
from nn.core.guards import ModuleGuard
from nn.core.module import Module
from nn.core.param import Buffer, Param, restore_payload
from nn.core.payload import Payload
from nn.core.table_param import note_optimizer
from nn.core.tree import Entry
from nn.optim.constraints import Constraint
from nn.optim.rule import Rule
from nn.optim.rule_kernel import CONSTRAINT
from nn.optim.schedules import Setting, value_of
from nn.optim.step_kernel import ANY_NUMBER
from nn.optim.stepper import Division, Settings, Stepper

Params = Module | Entry | Iterable[Module | Entry]
Group = tuple[Rule, list[Module | Entry]]

# So many steps in a row may find all their gradients discarded: at the start, and once training is under way.
_MOST_WASTED_AT_FIRST, _MOST_WASTED = 1, 9

# `step` first calls these with its Params and tables. It lets `nn.pytorch` bring the gradients of tables up to date.
before_step: list[Callable[[Collection[Entry]], None]] = []


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes. See `Optimizer`."""

    clip_grad_norm: Setting | None
    clip_grad_value: Setting | None
    norm_type: float
    constraint: Constraint | None


class Optimizer:
    """Applies a rule to Params and to the rows of tables. Any number of threads may call `step`.

    Each setting is an attribute that can be assigned, and is a number or a function of `steps`. To add a rule,
    subclass this, set the settings as attributes, call this constructor, and write `state` and `update`.

    Args:
        params: Modules, Params or a list of both. A module is followed when its Params are replaced.
        clip_grad_norm: Scales all gradients, dense and sparse, so that their joint norm is at most this.
        clip_grad_value: After that, clamps each element of a gradient to this size.
        norm_type: The p of that norm, which may be `math.inf`.
        constraint: Restored after each update: a `Clamp`, `MaxNorm` or `UnitNorm`.

    Attributes:
        epoch: What schedules made with `by_epoch` count. A Trainer sets it.
        grad_norm: With `clip_grad_norm`, the norm of the last step's gradients before clipping.
    """

    _ranges: ClassVar[dict[str, tuple[float, float]]] = {}
    _usual_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    _rule: Rule | None = None
    _seen_discard: int

    def __init__(
        self,
        params: Params,
        *,
        clip_grad_norm: Setting | None = None,
        clip_grad_value: Setting | None = None,
        norm_type: float = 2.0,
        constraint: Constraint | None = None,
    ) -> None:
        self._sources = sources_of(params)
        self.clip_grad_norm, self.clip_grad_value, self.norm_type = clip_grad_norm, clip_grad_value, norm_type
        self.constraint = constraint
        self.epoch = 0
        self.grad_norm: float | None = None
        stepper = self._start(0)
        if not stepper.owners:
            raise ValueError(f"{type(self).__name__} was given no Params")
        self._settings(stepper)
        note_optimizer(stepper.owners, is_new=True)

    @property
    def steps(self) -> int:
        """How many steps it has taken. It can be assigned."""
        return self._counter.item()

    @steps.setter
    def steps(self, steps: int) -> None:
        self._counter[0] = steps

    def state(self, width: int) -> Mapping[str, int | tuple[int, float]]:
        """The arrays that the rule keeps for a row of `width` values: by name a length, or (length, first value).

        They start as zeros unless a first value is given. A dense Param is one row.
        """
        return {}

    @staticmethod
    def update(*args: Any, **kwargs: Any) -> Any:
        """Changes one row in place. Numba compiles it, so write loops, or NumPy that Numba knows.

        It asks for its arguments by name: the 1-D arrays `value`, `grad` and those of `state`; `step`, which
        counts this row's updates from 1; and any setting, as a float64.
        """
        raise NotImplementedError

    def step(self) -> None:
        """Applies the gradients and clears them. Params without one are left alone.

        If any gradient is not finite, it discards them all, changes nothing, and raises FloatingPointError. A value
        that the step would make infinite or NaN stays as it is, the others move, and it raises OverflowError.
        """
        for hook in before_step:
            hook(self._stepper().owners)
        if self._seen_discard != cell.last_discard or self._wasted_steps:
            self._check_not_wasted()
        self._step(1.0)

    def _check_not_wasted(self) -> None:
        """Discarding a gradient skips a batch. Discarding all of them is a loop that calls `zero_grad` too late."""
        seen, self._seen_discard = self._seen_discard, cell.last_discard
        cells = [entry._cell for entry in self._stepper().owners if entry.requires_grad]
        if any(each.has_gradient for each in cells):
            self._wasted_steps = 0
        elif any(each.discarded_at > seen for each in cells):
            self._wasted_steps += 1
            if self._wasted_steps > (
                _MOST_WASTED if self.steps >= self._wasted_steps else _MOST_WASTED_AT_FIRST
            ):
                raise RuntimeError(
                    "zero_grad() keeps discarding the gradients just before step(), so nothing is trained. A compiled "
                    "function has run backward when it returns, and step() clears the gradients: remove zero_grad(). "
                    "To skip a batch, leave out step() too"
                )

    def zero_grad(self) -> None:
        """Discards the gradients. `step` clears them too, so a usual loop does not need this."""
        self._stepper().discard()

    def parameters(self) -> list[Entry]:
        """The Params and tables that it steps."""
        return list(self._stepper().handles)

    def state_dict(self) -> dict[str, Any]:
        """The counts of steps and epochs, and each dense Param's payload by its position in `parameters()`.

        Settings are not in it, and the state of stored rows is in their store.
        """
        payloads = {k: entry.payload for k, entry in enumerate(self.parameters()) if isinstance(entry, Param)}
        state = {k: payload and payload._asdict() for k, payload in payloads.items()}
        return {"steps": self.steps, "epoch": self.epoch, "state": state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave, for the same Params in the same order. It checks all of it first."""
        if not {"steps", "epoch", "state"} <= set(state_dict):
            raise ValueError(
                f"expected the keys 'steps', 'epoch' and 'state' of state_dict(), got {list(state_dict)}"
            )
        stepper, state = self._stepper(), state_dict["state"]
        params = {k: entry for k, entry in enumerate(stepper.handles) if isinstance(entry, Param)}
        if set(params) != set(state):
            raise ValueError(
                f"the state is for {len(state)} Params, but the optimizer has {len(params)}, or others"
            )
        steps, epoch = operator.index(state_dict["steps"]), operator.index(state_dict["epoch"])
        payloads = {k: state[k] and Payload(**state[k]) for k in params}
        for k, param in params.items():
            param._check_writable()
            trial = Param(param.value, name=param.name or param._path)
            trial.set_payload(payloads[k])
            stepper.owners[param][0].prepare(trial, param._by_rows)
        with critical:
            for k, param in params.items():
                restore_payload(param, payloads[k])
            self.steps, self.epoch = steps, epoch

    def __repr__(self) -> str:
        settings = "".join(
            f", {name}={getattr(self, name)}"
            for name in Rule(self, self._range_of).settings
            if name[0] != "_"
        )
        return f"{type(self).__name__}({len(self.parameters())} Params{settings})"

    def __getstate__(self) -> dict[str, Any]:
        derived = "_counter", "_plan", "_fixed", "_rule", "_seen_discard", "_wasted_steps"
        kept = {name: value for name, value in vars(self).items() if name not in derived}
        return kept | {"steps": self.steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(vars(self).pop("steps"))

    def _range_of(self, name: str) -> tuple[float, float]:
        return self._ranges.get(name, self._usual_range)

    def _groups(self) -> list[Group]:
        """Each rule that a step applies, with what it was given."""
        # With a new rule every payload is checked and copied, which freezing a layer should not cause.
        if self._rule is None or not self._rule.is_current():
            self._rule = Rule(self, self._range_of)
        return [(self._rule, self._sources)]

    def _start(self, steps: int) -> Stepper:
        self._counter = np.array([steps], np.int64)
        self._seen_discard, self._wasted_steps = cell.last_discard, 0
        self._fixed: tuple[Any, Any] = (None, None)  # Settings without schedules, and what they came to.
        return self._replan()

    def _replan(self) -> Stepper:
        groups = self._groups()
        guard = ModuleGuard(
            source for _, sources in groups for source in sources if isinstance(source, Module)
        )
        stepper = Stepper([(rule, entries_of(sources)) for rule, sources in groups], self._counter)
        note_optimizer(stepper.owners, is_new=False)
        self._plan = stepper, guard
        return stepper

    def _stepper(self) -> Stepper:
        stepper, guard = self._plan
        return stepper if stepper.generation == Trainable._generation and guard.holds() else self._replan()

    def _settings(self, stepper: Stepper) -> tuple[Stepper, Settings]:
        limits = self.clip_grad_value, self.clip_grad_norm, self.norm_type
        given: list[Any] = [stepper, limits, *[rule.read(rule.optimizer) for rule in stepper.rules]]
        if (fixed := self._fixed)[0] == given:
            return fixed[1]
        if not all(rule.is_current() for rule in stepper.rules):
            return self._settings(self._replan())
        steps = self.steps
        clipping = (
            self._limit("clip_grad_value", limits[0], steps),
            self._limit("clip_grad_norm", limits[1], steps),
            self._limit("norm_type", limits[2], steps),
        )
        numbers = np.array([x for rule in stepper.rules for x in rule.numbers(steps, self.epoch)], float)
        is_constrained = any(numbers.item(start + CONSTRAINT) for start in stepper.starts)
        if any(callable(setting) for settings in given[1:] for setting in settings):
            return stepper, Settings(numbers, clipping, steps, is_constrained)
        self._fixed = given, (result := (stepper, Settings(numbers, clipping, ANY_NUMBER, is_constrained)))
        return result

    def _limit(self, name: str, setting: Setting | None, steps: int) -> float:
        if setting is None and name != "norm_type":
            return math.inf
        limit = value_of(setting, steps, self.epoch)
        if not (isinstance(limit, (float, int, np.floating, np.integer)) and limit > 0):
            raise ValueError(f"{name} must be a number above 0, got {limit!r}")
        return float(limit)

    def _step(self, scale: float, division: Division | None = None) -> None:
        """A step on the gradients times `scale`. A Trainer calls it too."""
        norm = None
        while norm is None:
            stepper, settings = self._settings(self._stepper())
            norm = (
                stepper.step_divided(settings, scale, division) if division else stepper.step(settings, scale)
            )
        if self.clip_grad_norm is not None:
            self.grad_norm = norm


explain_in_class(Optimizer, hints.OPTIMIZER)


class Combined(Optimizer):
    """One optimizer with different rules or settings for different Params.

        Combined(Adagrad(model.parameters(kind="table")), Adam(model.parameters(exclude=tables)), clip_grad_norm=1)

    A step checks and clips all gradients together, and schedules count its steps. A Param in two parts is an error.
    Assigning `lr` sets it in every part.
    """

    def __init__(
        self,
        *optimizers: Optimizer,
        clip_grad_norm: Setting | None = None,
        clip_grad_value: Setting | None = None,
        norm_type: float = 2.0,
    ) -> None:
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"Combined takes optimizers, got {type(optimizer).__name__}; unpack a list with *"
                )
            if optimizer.clip_grad_norm or optimizer.clip_grad_value:
                raise ValueError(
                    f"clipping covers the whole step, so give it to Combined and not to {optimizer!r}"
                )
        self.optimizers = optimizers
        super().__init__(
            (), clip_grad_norm=clip_grad_norm, clip_grad_value=clip_grad_value, norm_type=norm_type
        )

    @property
    def lr(self) -> NoReturn:
        """Only for assigning, which sets it in every part."""
        raise AttributeError("each part of a Combined has its own lr: use optimizer.optimizers[i].lr")

    @lr.setter
    def lr(self, lr: Setting) -> None:
        for part in self.optimizers:
            part.lr = lr  # type: ignore[attr-defined]

    def _groups(self) -> list[Group]:
        return [group for part in self.optimizers for group in part._groups()]

    def __repr__(self) -> str:
        return f"Combined({', '.join(map(repr, self.optimizers))})"


class StepRoutine:
    """An optimizer's step with its present settings, for a kernel to call any number of times."""

    def __init__(self, optimizer: Optimizer, stepper: Stepper, settings: Settings) -> None:
        self._optimizer, self._stepper, self._settings = optimizer, stepper, settings
        self.routine, self._given = stepper.routine(settings)

    def finish(self, outcome: int) -> None:
        """After the last call. If that step was not taken, this takes it or raises."""
        if self._optimizer.clip_grad_norm is not None:
            self._optimizer.grad_norm = self._given.norm
        if outcome:
            self._stepper.slow_path(outcome)
            self._optimizer._step(1.0)


def fixed_settings(optimizer: Optimizer) -> tuple[Stepper, Settings] | None:
    """What a `StepRoutine` is made of. None if a setting follows a schedule, which is Python code."""
    stepper, settings = optimizer._settings(optimizer._stepper())
    return (stepper, settings) if settings.number == ANY_NUMBER else None


def entries_of(sources: list[Module | Entry]) -> list[Entry]:
    groups = (source.parameters() if isinstance(source, Module) else [source] for source in sources)
    return list(dict.fromkeys(entry for group in groups for entry in group))


def sources_of(params: Any) -> list[Module | Entry]:
    several = isinstance(params, Iterable) and not isinstance(params, Entry | Module)
    entries = list(params) if several else [params]
    for entry in entries:
        if isinstance(entry, Mapping):
            raise TypeError(
                "for groups of Params with their own settings, use nn.optim.Combined(Adam(a), Adam(b, lr=...))"
            )
        if not isinstance(entry, Entry | Module) or isinstance(entry, Buffer):
            of_torch = any(kind.__module__.startswith("torch.") for kind in type(entry).__mro__)
            cure = ", which is PyTorch's. Pass the `weight` of each layer from nn.pytorch" if of_torch else ""
            raise TypeError(f"an optimizer takes a module or Params, got {type(entry).__name__}{cure}")
    return entries
