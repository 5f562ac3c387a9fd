"""A mixture-of-experts layer with one expert on each rank: tokens go to their expert and back.

hccl4py run -n 4 examples/mixture_of_experts.py
"""

import numpy as np

import hccl4py

WIDTH = 16

with hccl4py.init() as comm:
    shared = np.random.default_rng(0)
    router = shared.standard_normal((WIDTH, comm.size), np.float32)
    experts = shared.standard_normal((comm.size, WIDTH, WIDTH), np.float32)
    tokens = np.random.default_rng([1, comm.rank]).standard_normal(
        (50 + 10 * comm.rank, WIDTH), np.float32
    )

    choice = (tokens @ router).argmax(axis=1)
    order = choice.argsort(kind="stable")
    sent = np.bincount(choice, minlength=comm.size)
    received = comm.all_to_all(sent)

    # Counts are in elements, so each token counts WIDTH times.
    inbox = np.empty((received.sum(), WIDTH), np.float32)
    comm.all_to_all_v(tokens[order], inbox, sent * WIDTH, received * WIDTH)
    answers = np.tanh(inbox @ experts[comm.rank])
    output = np.empty_like(tokens)
    output[order] = comm.all_to_all_v(
        answers, np.empty_like(tokens), received * WIDTH, sent * WIDTH
    )

    np.testing.assert_allclose(
        output, np.tanh(np.einsum("ti,tio->to", tokens, experts[choice])), atol=1e-4
    )
    total = comm.all_reduce(len(tokens))
    if comm.rank == 0:
        print(f"{total} tokens match a layer computed in one process")
