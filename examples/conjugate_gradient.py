"""Poisson's equation on a grid that is divided by rows, solved by conjugate gradients.

hccl4py run -n 4 examples/conjugate_gradient.py
"""

import numpy as np

import hccl4py

SIDE = 96


def laplacian(comm: hccl4py.Communicator, u: np.ndarray) -> np.ndarray:
    """Apply the five-point stencil, after exchanging halo rows with the neighbours."""
    padded = np.pad(u, 1)
    # Each is the neighbour, the row that it needs, and the halo row that it fills.
    edges = [(comm.rank - 1, 1, 0), (comm.rank + 1, -2, -1)]
    edges = [edge for edge in edges if 0 <= edge[0] < comm.size]
    comm.batch_send_recv(
        sends=[(padded[row], peer) for peer, row, _ in edges],
        recvs=[(padded[halo], peer) for peer, _, halo in edges],
    )
    return 4 * u - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]


def solve(comm: hccl4py.Communicator, b: np.ndarray) -> tuple[np.ndarray, int]:
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    norm = comm.all_reduce(np.vdot(residual, residual))
    for iteration in range(1, 1000):
        applied = laplacian(comm, direction)
        step = norm / comm.all_reduce(np.vdot(direction, applied))
        x += step * direction
        residual -= step * applied
        norm, previous = comm.all_reduce(np.vdot(residual, residual)), norm
        if norm < 1e-20:
            return x, iteration
        direction = residual + norm / previous * direction
    raise RuntimeError("no convergence")


with hccl4py.init() as comm:
    # The right-hand side is made from a known solution, on the whole grid.
    exact = np.random.default_rng(0).standard_normal((SIDE, SIDE))
    stencil = 2 * np.eye(SIDE) - np.eye(SIDE, k=1) - np.eye(SIDE, k=-1)
    rows = np.array_split(np.arange(SIDE), comm.size)[comm.rank]
    x, iterations = solve(comm, (stencil @ exact + exact @ stencil)[rows])

    error = comm.all_reduce(np.abs(x - exact[rows]).max(), op="max")
    assert error < 1e-6
    if comm.rank == 0:
        print(f"{iterations} iterations match the exact solution to {error:.0e}")
