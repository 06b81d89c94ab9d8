"""The checks that every ``nn.Module`` component faces."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from capsule_zoo.layers.agreement import Results, add_gradients
from capsule_zoo.testing.checks.suite import Finding, Suite, attempt, require


class ModuleChecks(Suite):
    """Checks of a component in a harness that takes one batch tensor and gives named results."""

    def build(self) -> Any:
        """Return a new instance, as training would start it."""
        return self.component.build()

    def draw_inputs(self, batch: int = 3) -> Tensor:
        """Return a random float32 batch."""
        raise NotImplementedError

    def run(self, module: Any, inputs: Tensor) -> Results:
        """Call the component, and fail the check if a result has the wrong type or shape."""
        raise NotImplementedError

    @cached_property
    def _moved(self) -> nn.Module:
        module = torch.enable_grad()(self.build)()
        for parameter in module.parameters():
            spread = float(parameter.data.std()) if parameter.numel() > 1 else 0.0
            parameter.data.add_(torch.rand_like(parameter) - 0.5, alpha=0.4 * (spread or 1))
        return module.eval()

    def copy_trained(self) -> Any:
        """Return an instance for evaluation, without the zeros and ones that hide mistakes."""
        module = self._moved
        with attempt(
            "It cannot be copied, as training needs. Look for a tensor that is computed from one "
            "that requires a gradient, and kept: assign learned values as nn.Parameter."
        ):
            return copy.deepcopy(module)

    @torch.enable_grad()
    def take_step(self, module: nn.Module, inputs: Tensor, *, half: bool = False) -> Results:
        """Return the results and gradients of a training step."""
        inputs = inputs.detach().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            results = self.run(module.train(), inputs.clone())
        return add_gradients(results, module, {"input": inputs})

    def check_shapes(self) -> None:
        module = self.build().eval()
        for batch in (3, 1, 7):
            advice = " Look for a fixed batch size, or squeeze() without an axis." * (batch != 3)
            with attempt(f"It fails on a batch of {batch} on the CPU.{advice}"):
                self.run(module, self.draw_inputs(batch))

    def check_finite_gradients(self) -> None:
        module = self.copy_trained()
        with attempt("A training step fails."):
            for _ in range(2):  # A graph that is kept from the first call breaks only the second.
                values = require_finite(self.take_step(module, self.draw_inputs()))
        require(
            not values or values.get("gradient for the input", torch.zeros(1)).any(),
            "No gradient reaches its input, so nothing before it can learn. Look for detach(), "
            "no_grad(), or a round trip through NumPy.",
        )

    def check_finite_at_zero(self) -> None:
        with attempt(
            "It fails on an input of zeros. A square root has an infinite slope at 0, and 0 / 0 is "
            "NaN: take norms with capsule_zoo.functional.length, and guard each denominator."
        ):
            require_finite(self.take_step(self.build(), torch.zeros_like(self.draw_inputs())))

    def check_batch_independence(self) -> None:
        inputs = self.draw_inputs()
        together = self.run(self.copy_trained(), inputs.clone())
        require_same(
            {name: value[1:2] for name, value in together.items()},
            self.run(self.copy_trained(), inputs[1:2]),
            "In evaluation, a sample's result depends on the rest of its batch. Look for a mean, a "
            "sum or a softmax over axis 0.",
        )

    def check_no_state(self) -> None:
        module, inputs = self.copy_trained(), self.draw_inputs()
        before, given = copy.deepcopy(module.state_dict()), inputs.clone()
        first = copy.deepcopy(self.run(module, given))
        require(given.equal(inputs), "It overwrites its input. Write x = x * y for x *= y.")
        self.run(module, self.draw_inputs())
        otherwise = (
            "In evaluation, the same input gives another result the second time. Start logits and "
            "couplings afresh on every call, and draw random numbers only if self.training."
        )
        require_same(self.run(module, inputs), first, otherwise, 1e-6)
        require_same(module.state_dict(), before, "Evaluating it changes its state dict.", 0)

    def check_dtype(self) -> None:
        advice = "Make tensors with x.new_zeros(...) or dtype=x.dtype, and do not call float()."
        with attempt(f"It does not follow its input to float64. {advice}"):
            values = self.take_step(self.copy_trained().double(), self.draw_inputs().double())
            for name, value in values.items():
                require(value.dtype == torch.float64, f"Its {name} is {value.dtype}.")

    def check_half_precision(self) -> None:
        module = self.copy_trained()
        with attempt("It cannot train with --precision bf16.", "warning"):
            require_finite(self.take_step(module, self.draw_inputs(), half=True))

    def check_device(self) -> None:
        device = "cuda" if torch.cuda.is_available() else "meta"
        module, inputs = self.copy_trained().to(device), self.draw_inputs().to(device)
        with attempt(
            "It does not follow its input to another device. Make new tensors with "
            "x.new_zeros(...) or device=x.device, and keep constants with register_buffer."
        ):
            try:
                with _OneDevice():
                    values = self.take_step(module, inputs)
            except (RuntimeError, TypeError) as error:
                if device == "cuda" or "devices" in str(error) or "expected device" in str(error):
                    raise
                raise Finding("It needs values, so only a GPU could tell.", "skipped") from error
            for name, value in values.items():
                require(value.device == inputs.device, f"Its {name} is on {value.device}.")

    def check_save_and_load(self) -> None:
        module, inputs = self.copy_trained().train(), self.draw_inputs()
        self.run(module, inputs.clone())  # moves any batch statistics
        # Registered parameters now need no gradient, so only an unregistered tensor still does.
        require(
            not any(tensor.requires_grad for tensor in _find_leaves(module.requires_grad_(False))),
            "It holds a tensor that requires a gradient but is not registered, so it is neither "
            "trained nor saved. Assign it as an nn.Parameter, and keep several in an "
            "nn.ParameterList or nn.ModuleList.",
        )
        state, restored = module.state_dict(), self.build()
        for name, value in state.items():
            require(isinstance(value, Tensor), f"Its state '{name}' is no tensor, so is not saved.")
        with attempt("Its saved state does not load into a new instance."):
            restored.load_state_dict(state)
        otherwise = (
            "A new instance with the same state dict gives another result. Keep all that is "
            "random or learned in an nn.Parameter or a buffer."
        )
        expected = self.run(module.eval(), inputs.clone())
        require_same(self.run(restored.eval(), inputs), expected, otherwise, 1e-6)


def require_shape(name: str, value: Any, **axes: int) -> Results:
    """Return ``{name: value}`` if it is a floating-point tensor with these axes."""
    found = getattr(value, "dtype", type(value).__name__)
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    require(is_float, f"Its {name} must be a floating-point tensor, but is {found}.")
    shape, wanted = tuple(value.shape), tuple(axes.values())
    require(shape == wanted, f"Its {name} must be ({', '.join(axes)}) = {wanted}, but is {shape}.")
    return {name: value}


def require_same(actual: Results, wanted: Results, otherwise: str, tolerance: float = 1e-3) -> None:
    """Fail unless each tensor is within ``tolerance`` of its largest wanted value."""
    require(actual.keys() == wanted.keys(), f"{otherwise} (See {actual.keys() ^ wanted.keys()}.)")
    for name, value in wanted.items():
        if value.numel():
            gap = float((actual[name].double() - value.double()).nan_to_num(torch.inf).abs().max())
            allowed = tolerance * float(value.double().abs().max()) + 1e-7
            require(gap <= allowed, f"{otherwise} (Its {name} differs by up to {gap:.2g}.)")


def require_finite(values: Results) -> Results:
    """Return the values if none is NaN or infinite."""
    for name, value in values.items():
        require(value.isfinite().all(), f"Its {name} holds NaN or infinity.")
    return values


def require_unit_range(name: str, values: Tensor, advice: str) -> None:
    """Fail unless values that serve as class scores lie in [0, 1]."""
    low, high = float(values.min()), float(values.max())
    otherwise = f"Its {name} must lie in [0, 1], but span {low:.3g} to {high:.3g}. {advice}"
    require(low >= 0 and high <= 1 + 1e-4, otherwise)


class _OneDevice(TorchFunctionMode):
    """Refuses a CPU tensor beside a ``meta`` one, as CUDA would. Matrix products let it pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        given = [v for arg in args for v in (arg if isinstance(arg, list | tuple) else [arg])]
        floats = [v for v in given if isinstance(v, Tensor) and v.ndim and v.is_floating_point()]
        is_transfer = name in ("to", "type_as", "copy_", "expand_as", "view_as", "reshape_as")
        if not is_transfer and len({value.device for value in floats}) > 1:
            raise RuntimeError(f"{name} was given tensors on two devices")
        return func(*args, **(kwargs or {}))


def _find_leaves(holder: object, depth: int = 12) -> Iterator[Tensor]:
    """Yield the leaf tensors that a module keeps, in its attributes and their containers."""
    holder = vars(holder) if isinstance(holder, nn.Module) else holder
    holder = list(holder.values()) if isinstance(holder, dict) else holder
    if isinstance(holder, list | tuple) and depth:
        for item in holder:
            yield from _find_leaves(item, depth - 1)
    elif isinstance(holder, Tensor) and holder.is_leaf:
        yield holder
