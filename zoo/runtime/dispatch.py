"""The base of whatever watches torch's operations."""

from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing here runs under `torch.compile`, and guarding against it costs a long import."""
        return False
