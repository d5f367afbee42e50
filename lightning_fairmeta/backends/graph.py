"""The meta-step as a CUDA graph. On a GPU the step is bound by launching its many small kernels."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.errors import warn
from lightning_fairmeta.functional.episodes import Episodes, Rows
from lightning_fairmeta.functional.primal_dual import InnerLoop, MetaGradient

Step = Callable[[], MetaGradient]
_WARM_UP_STEPS = 3
# Each shape of batch needs a graph, which holds on to its memory.
_MOST_GRAPHS = 4


def capture(step: Step, device: torch.device) -> Step:
    """Record a step, and give a function that replays it into the same output tensors."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        watching = torch.cuda.get_sync_debug_mode()
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                step()
            # A step that waits for the host cannot be captured. Find that out here, where failing is harmless.
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(watching)
        torch.cuda.current_stream().wait_stream(stream)
        # thread_local lets NCCL's watchdog thread go on polling meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = step()

    def replay() -> MetaGradient:
        graph.replay()
        return outputs

    return replay


class GraphBackend(GeneralBackend):
    """Replays the general backend's step. The graph reads the network's weights in place, so it follows training.

    Averaging over processes and the optimiser stay outside the graph, and neither waits for the host.
    """

    def __init__(
        self, network: nn.Module, loop: InnerLoop, record: Callable[[Step, torch.device], Step] = capture
    ) -> None:
        super().__init__(network, loop)
        self._record = record
        self._graphs: dict[object, tuple[list[Tensor], Step]] = {}
        self._capturable = True

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        given = [*episodes.support, *episodes.query, multipliers]
        network = self.forward.network
        key = (
            *((tensor.shape, tensor.dtype) for tensor in given),
            *(tensor.data_ptr() for tensor in network.parameters()),
            *(module.training for module in network.modules()),
        )
        if key not in self._graphs and self._capturable and len(self._graphs) < _MOST_GRAPHS:
            self._capture(key, given)
        if key not in self._graphs:
            return super().meta_gradient(episodes, multipliers)
        inputs, replay = self._graphs[key]
        for static, tensor in zip(inputs, given, strict=True):
            static.copy_(tensor)
        # The next replay overwrites the outputs.
        return MetaGradient(*(output.clone() for output in replay()))

    def _capture(self, key: object, given: list[Tensor]) -> None:
        inputs = [tensor.clone() for tensor in given]
        episodes, device = Episodes(Rows(*inputs[:4]), Rows(*inputs[4:8])), inputs[0].device

        def step() -> MetaGradient:
            # Autocast's cache would keep casts of old weights in the graph.
            with torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False):
                return GeneralBackend.meta_gradient(self, episodes, inputs[8])

        try:
            self._graphs[key] = inputs, self._record(step, device)
        except RuntimeError as error:
            self._capturable = False
            warn(
                "The step cannot be captured in a CUDA graph, so it runs without one, which is slower. Remove "
                f".item(), boolean indexing and branches on values from the network and the constraint: {error}"
            )
        else:
            if len(self._graphs) == _MOST_GRAPHS:
                warn(f"Batches came in {_MOST_GRAPHS} shapes. Others run without a CUDA graph; pad to one shape.")
