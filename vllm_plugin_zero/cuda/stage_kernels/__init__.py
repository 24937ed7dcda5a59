"""The Triton kernels of the stage that each module is named after.

Those that read and write one request's state run as one warp, so that their loads
precede their stores.
"""
