"""One run of each peer. Each imports only what it needs, since that is timed. All are told the number of states."""

import time

import numpy as np

from benchmarks.problems import ENOUGH_DRAWS, effective_draws, found

MAX_SECONDS = 20


def _slowest(matrix):
    return -1 / np.log(np.sort(np.abs(np.linalg.eigvals(matrix)))[-2])


def _until_enough(advance, first=8):
    """`advance(count)` gives that many more rows of monitored values. The first quarter is dropped."""
    rows, sampling, size = [], 0.0, 0.0
    while size < ENOUGH_DRAWS and sampling < MAX_SECONDS:
        began = time.perf_counter()
        rows += list(advance(max(len(rows) // 2, first)))
        sampling += time.perf_counter() - began
        size = effective_draws(*np.transpose(rows[len(rows) // 4 :]))
    return {"sweeps": len(rows), "sampling": sampling, "effective": size, "converged": size >= ENOUGH_DRAWS}


def bayesian_msm(kind, size, folder):
    from deeptime.markov import TransitionCountEstimator
    from deeptime.markov.msm import MaximumLikelihoodMSM
    from deeptime.markov.tools.estimation import tmatrix_sampler

    counts = TransitionCountEstimator(1, "sample").fit_fetch(np.load(folder / "y.npy")).submodel_largest()
    start = MaximumLikelihoodMSM().fit_fetch(counts).transition_matrix
    sampler = tmatrix_sampler(counts.count_matrix, reversible=True, T0=start)
    return _until_enough(lambda count: [[_slowest(each)] for each in sampler.sample(count)])


def _starting_emissions(size):
    """Near the truth, which spares the peers the search that we pay for."""
    return (np.repeat(np.eye(size), 2, 1) + 0.2) / (2 + 0.4 * size)


def _starting_matrix(size):
    return 0.9 * np.eye(size) + 0.1 / size


def bayesian_hmm(kind, size, folder):
    from deeptime.markov.hmm import BayesianHMM, DiscreteOutputModel, HiddenMarkovModel, MaximumLikelihoodHMM

    y = np.load(folder / "y.npy")
    start = HiddenMarkovModel(_starting_matrix(size[1]), DiscreteOutputModel(_starting_emissions(size[1])))
    best = MaximumLikelihoodHMM(start, 1).fit_fetch([y])

    def advance(count):
        draws = BayesianHMM(best, n_samples=count).fit_fetch([y]).samples
        return [[_slowest(each.transition_model.transition_matrix)] for each in draws]

    return _until_enough(advance, 50)


def hmmlearn(kind, size, folder):
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(size[1], n_iter=200, init_params="s", implementation="scaling", random_state=0)
    model.transmat_, model.emissionprob_ = _starting_matrix(size[1]), _starting_emissions(size[1])
    model.fit(np.load(folder / "y.npy")[:, None])


def dynamax(kind, size, folder):
    import jax
    from dynamax.hidden_markov_model import CategoricalHMM

    from benchmarks.compiling import compilations

    with compilations() as compiled:
        model, emissions = CategoricalHMM(size[1], 1, 2 * size[1]), _starting_emissions(size[1])[:, None]
        start = model.initialize(
            jax.random.key(0), transition_matrix=_starting_matrix(size[1]), emission_probs=emissions
        )
        jax.block_until_ready(model.fit_em(*start, np.load(folder / "y.npy")[:, None], num_iters=30, verbose=False))
    return {"compiling": compiled.seconds}


def _run_kernel(kernel, monitor, num_warmup):
    """The result, and the last state."""
    import jax

    from benchmarks.compiling import compilations

    with compilations() as compiled:
        step, states = (
            jax.jit(lambda state: kernel.sample(state, (), {})),
            [kernel.init(jax.random.key(0), num_warmup, None, (), {})],
        )
        states[0] = jax.block_until_ready(step(step(states[0])))

    def advance(count):
        for _ in range(count):
            states[0] = step(states[0])
            yield monitor(states[0].z)

    return _until_enough(advance) | {"compiling": compiled.seconds}, states[0]


def nuts(kind, size, folder):
    """On the likelihood with the path summed out by dynamax."""
    import jax.numpy as jnp
    import numpyro
    from dynamax.hidden_markov_model.inference import hmm_filter
    from numpyro.distributions import Dirichlet, biject_to, constraints

    y, size = np.load(folder / "y.npy"), size[1]

    def model():
        matrix = numpyro.sample("matrix", Dirichlet(jnp.ones((size, size))))
        emissions = numpyro.sample("emissions", Dirichlet(jnp.ones((size, 2 * size))))
        numpyro.factor("y", hmm_filter(jnp.full(size, 1 / size), matrix, jnp.log(emissions).T[y]).marginal_loglik)

    start = numpyro.infer.init_to_value(
        values={"matrix": _starting_matrix(size), "emissions": _starting_emissions(size)}
    )
    kernel = numpyro.infer.NUTS(model, init_strategy=start, max_tree_depth=6)
    return _run_kernel(kernel, lambda z: [_slowest(biject_to(constraints.simplex)(z["matrix"]))], 100)[0]


def discrete_gibbs(kind, size, folder):
    from numpyro.infer import NUTS, DiscreteHMCGibbs

    from benchmarks import models

    y = np.load(folder / "y.npy")
    kernel = DiscreteHMCGibbs(NUTS(lambda: getattr(models, f"plain_{kind}")(y, 2 * size[-1])))
    result, state = _run_kernel(kernel, lambda z: [float(z["alpha"]), float(z["birth_rate"])], 100)
    start, index = np.asarray(state.z["start"])[:, None], np.arange(len(y))
    alive = (start <= index) & (index <= start + np.asarray(state.z["life"])[:, None])
    return lambda: result | {"found": found(folder, state.z["members"].T > 0, alive)}
