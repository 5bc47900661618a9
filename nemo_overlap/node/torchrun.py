"""Starts the ranks of a job that has one node."""


def torchrun_options(ranks: int) -> list[str]:
    """Returns the options of `python` that start so many ranks of what follows them."""
    # By default the ranks meet at the host's name, and wait for it for ever where it does not resolve.
    return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
