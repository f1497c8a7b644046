"""What a traced function's results depend on, read from its jaxpr."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Jaxpr, Var

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def _downstream(jaxpr: Jaxpr) -> set[Var]:
    """Variables that the inputs reach. Any input of an equation counts as reaching all its outputs."""
    reached = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if any(isinstance(var, Var) and var in reached for var in equation.invars):
            reached.update(equation.outvars)
    return reached


def depends_on_argument(function: Callable[[Argument], Any], example: Argument) -> Any:
    """The result's pytree with a bool for each leaf: False proves that the leaf ignores the argument."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    reached = _downstream(closed.jaxpr)
    flags = [isinstance(var, Var) and var in reached for var in closed.jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), flags)


def hoist(function: Callable[[Argument], Result], example: Argument) -> Callable[[Argument], Result]:
    """The same function, with all work that ignores its argument done once, now.

    XLA does not lift such work out of loops on CPU, and in a model's log density it is often most of it.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr = closed.jaxpr
    reached = _downstream(jaxpr)
    once = [equation for equation in jaxpr.eqns if reached.isdisjoint(equation.outvars)]
    each_call = [equation for equation in jaxpr.eqns if not reached.isdisjoint(equation.outvars)]
    read = [*(var for equation in each_call for var in equation.invars), *jaxpr.outvars]
    shared = list(dict.fromkeys(var for var in read if isinstance(var, Var) and var not in reached))
    known = jax.core.eval_jaxpr(jaxpr.replace(invars=[], outvars=shared, eqns=once), closed.consts)
    rest = jaxpr.replace(constvars=shared, eqns=each_call)

    def hoisted(argument: Argument) -> Result:
        leaves = jax.core.eval_jaxpr(rest, known, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return hoisted
