"""The one way from a call to its launches, by way of torch's dispatcher or autograd only where they have work to do."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from portakern.ops import checks  # noqa: F401, as _SOURCE uses it
from portakern.ops.plan import Plan
from portakern.runtime import dispatch, recording, settings, torch_internals
from portakern.runtime.arguments import VECTOR_BYTES

MOST_PLANS = 512  # of one op; then the oldest goes

_PLAIN = (torch.Tensor, torch.nn.Parameter)

_library = torch.library.Library("portakern", "DEF")


# Loops over an op's arguments would take a third of a small call's time, so these two are written out for each op.
_SOURCE = """
def make(is_traced, has_modes, indirectly, with_graph, scope, plans, new_plan, check, check_values, switches, ranged):
    def call({arguments}):
        if is_traced() or has_modes() or {is_unusual}:
            return indirectly({arguments})
        if ({learns}) and torch.is_grad_enabled():
            return (indirectly if {is_meta} else with_graph)({arguments})
        {run}

    def run({arguments}):
        {run}

    return call, run
"""
_RUN = """try:
            plan = plans.get(key := (scope(), {key}))
        except (AttributeError, RuntimeError, TypeError):  # a sparse tensor, say, or an option that cannot be hashed
            check({arguments})
            raise
        if plan is None:
            if {is_meta}:  # asked only here, since no plan's key has that device
                return indirectly({arguments})
            plan = new_plan(key, {arguments})
        if check_values and checks.reads_indices():
            check_values({arguments})
        return plan({tensors})"""
_IS_UNUSUAL = "{0} is not None and (type({0}) not in _PLAIN or {0}.is_neg())"
_LAYOUT = "None if {0} is None else ({0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.data_ptr() % {1})"

_START_TOGETHER = "{0} is not None and {1} is not None and {0}.data_ptr() == {1}.data_ptr()"


class Op:
    """Defines torch.ops.portakern.<name>. `call` and the functions given here take the schema's arguments.

    A plan may assume the settings, the options, and each tensor's shape, strides, dtype, device and 16-byte alignment.

    Args:
        planner: takes a Plan first, notes the call's steps in it, and gives its results. One that is None is an empty
            tensor to torch.
        fake: gives results with the strides of the planner's.
        check: raises for wrong arguments. Those that have a plan were checked when it was made.
        check_values: reads index tensors back and checks them, if PORTAKERN_CHECK asks for that.
        switches: tells what else a plan assumes, given the first argument.
        ranged: some tensors' names, and a function of all the tensors. It tells what a plan assumes of those where
            that is less than usual, and is otherwise None.
        aliases: pairs of tensors' names, of which the planner may ask whether they start together.
        autocast: gives the arguments as autocast would have them.
        save, differentiate: as `setup_context` and `backward` of torch.library.register_autograd.
    """

    call: Callable[..., Any]

    def __init__(
        self,
        schema: str,
        planner: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        check: Callable[..., None] = lambda *arguments: None,
        check_values: Callable[..., None] | None = None,
        switches: Callable[[Any], Hashable] | None = None,
        ranged: tuple[Sequence[str], Callable[..., Hashable]] | None = None,
        aliases: Sequence[tuple[str, str]] = (),
        autocast: Callable[..., Sequence[Any]] | None = None,
        save: Callable[..., None] | None = None,
        differentiate: Callable[..., Any] | None = None,
    ) -> None:
        self.name = name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.plans: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self._planner, self._fake, self._check, self._autocast = planner, fake, check, autocast
        self._save, self._differentiate = save, differentiate
        self._op = getattr(torch.ops.portakern, name).default
        types = torch_internals.argument_types(self._op)
        self._tensors = [n for n, kind in enumerate(types.values()) if "Tensor" in kind]

        # In eager mode, this way to autograd is far quicker than the dispatcher's.
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        written: dict[str, Any] = {}
        source = _source(types, bool(switches), ranged[0] if ranged else (), aliases)
        exec(compile(source, f"<portakern.{name}>", "exec"), globals(), written)
        self.call, self._run = written["make"](
            torch.compiler.is_dynamo_compiling, (lambda: True) if recording.IS_ON else torch_internals.has_modes,
            self._indirectly, torch_internals.applying(self._function), settings.current, self.plans, self._new_plan,
            check, check_values, switches, ranged and ranged[1],
        )  # fmt: skip

        real, checked = (recording.of_op(name, _for_torch(f, len(types))) for f in (self._run, self._checked_fake))
        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(self._op, checked, lib=_library)
        if "!" not in schema:  # torch has no gradient for an op that writes to its inputs
            torch.library.register_autograd(self._op, self._backward, setup_context=self._setup, lib=_library)

    def _new_plan(self, key: Hashable, *arguments: Any) -> Callable[..., Any]:
        self._check(*arguments)
        plan, given = Plan(dispatch.site_of(arguments[0].device), [arguments[n] for n in self._tensors]), [*arguments]
        for n, stand_in in zip(self._tensors, plan.tensors, strict=True):
            given[n] = stand_in
        finished = self.plans[key] = plan.finished(self._planner(plan, *given))
        if len(self.plans) > MOST_PLANS:
            self.plans.popitem(last=False)
        return finished

    def _indirectly(self, *arguments: Any) -> Any:
        if self._autocast:
            arguments = tuple(self._autocast(*arguments))
        if torch.compiler.is_dynamo_compiling() or torch_internals.has_modes(or_autocast=False) or recording.IS_ON:
            return self._dispatch(arguments)
        learns = False
        for x in arguments:
            if isinstance(x, torch.Tensor):
                if type(x) not in _PLAIN or x.is_meta or x.is_neg():
                    return self._dispatch(arguments)
                learns = learns or x.requires_grad
        return self._function.apply(*arguments) if learns and torch.is_grad_enabled() else self._run(*arguments)

    def _dispatch(self, arguments: Sequence[Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the fake checks them, in a hundredth of the time that tracing would
            return self._op(*arguments)
        if torch_internals.has_dual_tensors():
            _refuse_tangents(arguments)
        self._check(*arguments)
        return self._op(*arguments)

    def _checked_fake(self, *arguments: Any) -> Any:
        self._check(*arguments)
        return self._fake(*arguments)

    def _forward(self, ctx: Any, *arguments: Any) -> Any:
        output = self._run(*arguments)
        self._setup(ctx, arguments, output)
        return output

    def _setup(self, ctx: Any, inputs: Any, output: Any) -> None:
        ctx.scope = settings.current()
        if self._save:
            self._save(ctx, inputs, output)

    def _backward(self, ctx: Any, *gradients: Any) -> Any:
        if self._differentiate is None:
            raise NotImplementedError(f"the gradient of {self.name} is not implemented")
        # This may be another thread, or after the `with` block.
        return settings.call_in(ctx.scope, self._differentiate, ctx, *gradients)


def _source(
    types: Mapping[str, str], has_switches: bool, ranged: Sequence[str], aliases: Sequence[tuple[str, str]]
) -> str:
    """The arguments are a0, a1 and so on, as their own names could hide one that the source uses."""
    names = {name: f"a{n}" for n, name in enumerate(types)}
    tensors = [names[name] for name, kind in types.items() if "Tensor" in kind]

    def part(name: str) -> str:
        form = _LAYOUT if "Tensor" in types[name] else "tuple({0})" if "List" in types[name] else "{0}"
        return form.format(names[name], VECTOR_BYTES)

    key = [part(name) for name in types if name not in ranged]
    if ranged:
        key.append(f"ranged({', '.join(tensors)}) or ({', '.join(map(part, ranged))})")
    key += [_START_TOGETHER.format(names[a], names[b]) for a, b in aliases]
    parts = {"arguments": ", ".join(names.values()), "tensors": ", ".join(tensors)}
    parts["is_meta"] = " or ".join(f"{x} is not None and {x}.is_meta" for x in tensors)
    return _SOURCE.format(
        **parts,
        is_unusual=" or ".join(map(_IS_UNUSUAL.format, tensors)),
        learns=" or ".join(f"{x} is not None and {x}.requires_grad" for x in tensors),
        run=_RUN.format(**parts, key=", ".join(key + ["switches(a0)"] * has_switches)),
    )


def _for_torch(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """torch leaves out last arguments that have their default, which is None, and takes no None among results."""

    def call(*arguments: Any) -> Any:
        results = function(*arguments, *[None] * (count - len(arguments)))
        if results is None or isinstance(results, torch.Tensor):
            return results
        return tuple(arguments[0].new_empty(0, dtype=torch.float32) if x is None else x for x in results)

    return call


def _refuse_tangents(arguments: Sequence[Any]) -> None:
    """torch would drop them without a word, which makes a derivative of zero."""
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments):
        raise NotImplementedError("portakern's ops have no forward-mode derivative: use reverse mode, or pk.reference")
