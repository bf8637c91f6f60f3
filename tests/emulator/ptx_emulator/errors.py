"""What the emulator raises."""


class KernelFault(Exception):
    """The kernel did something that is undefined on a GPU, or that the emulator does not know.

    It is no RuntimeError, so that actfuse's search cannot take it for a candidate to skip.
    """
