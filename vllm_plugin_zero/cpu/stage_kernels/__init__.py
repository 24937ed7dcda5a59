"""The Numba kernels of the stage that each module is named after."""
