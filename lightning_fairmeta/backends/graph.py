"""The meta-step as a CUDA graph. On a GPU the step is bound by launching its many small kernels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.errors import warn
from lightning_fairmeta.functional.episodes import Episodes, Rows
from lightning_fairmeta.functional.networks import tensors_of
from lightning_fairmeta.functional.primal_dual import InnerLoop, MetaGradient

Result = TypeVar("Result")
Step = Callable[[], MetaGradient]
_WARM_UP_STEPS = 3
# Each shape of batch needs a graph, which holds on to its memory.
_MOST_GRAPHS = 4


def _recorded(graph: "torch.cuda.CUDAGraph", step: Callable[[], Result]) -> Result:
    # thread_local lets NCCL's watchdog thread go on polling meanwhile.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        outputs = step()
    except BaseException:
        # Ending a spoilt capture fails too, with an error that says nothing of the cause.
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return outputs


def capture(step: Step, device: torch.device) -> Step:
    """Record a step, and give a function that replays it into the same output tensors.

    Unlike ``torch.cuda.graph``, a failure leaves the caller on its own stream, and raises the step's own error.
    """
    with torch.cuda.device(device):
        own = torch.cuda.current_stream()
        stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        watching = torch.cuda.get_sync_debug_mode()
        stream.wait_stream(own)
        try:
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_STEPS):
                    step()
                # A step that waits for the host cannot be captured. Find that out here, where failing is harmless.
                torch.cuda.set_sync_debug_mode("error")
                step()
                torch.cuda.set_sync_debug_mode(watching)
                torch.cuda.synchronize()
                try:
                    outputs = _recorded(graph, step)
                except RuntimeError:
                    # The generator of random numbers counts as being captured until some capture ends well.
                    with suppress(RuntimeError):
                        _recorded(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=device))
                    raise
        finally:
            torch.cuda.set_sync_debug_mode(watching)
            own.wait_stream(stream)

    def replay() -> MetaGradient:
        graph.replay()
        return outputs

    return replay


class GraphBackend(GeneralBackend):
    """Replays the general backend's step. The graph reads the network's weights in place, so it follows training.

    Averaging over processes and the optimiser stay outside the graph, and neither waits for the host.
    """

    def __init__(
        self,
        network: nn.Module,
        loop: InnerLoop,
        others: Sequence[Tensor] = (),
        record: Callable[[Step, torch.device], Step] = capture,
    ) -> None:
        super().__init__(network, loop, others)
        self._record = record
        self._graphs: dict[object, tuple[list[Tensor], Step]] = {}
        self._capturable = True

    def meta_gradient(self, episodes: Episodes, multipliers: Tensor) -> MetaGradient:
        given = [*episodes.support, *episodes.query, multipliers]
        network = self.forward.network
        key = (
            *((tensor.shape, tensor.dtype) for tensor in given),
            *(tensor.data_ptr() for tensor in tensors_of(network).values()),
            # Such as a layer's mode, or a temperature that a callback lowers.
            *(value for layer in network.modules() for value in vars(layer).values() if isinstance(value, int | float)),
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
        episodes = Episodes(Rows(*inputs[:4]), Rows(*inputs[4:8]))
        device = inputs[0].device

        def step() -> MetaGradient:
            # Autocast's cache would keep casts of old weights in the graph.
            with torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False):
                return GeneralBackend.meta_gradient(self, episodes, inputs[8])

        # A fault of the network itself comes up here, as it would on any backend.
        step()
        try:
            self._graphs[key] = inputs, self._record(step, device)
        except RuntimeError as error:
            self._capturable = False
            cause = str(error).splitlines()[0].rstrip(".")
            message = f"The step cannot be captured in a CUDA graph, so it runs without one, which is slower: {cause}."
            if "synchroniz" in str(error):
                message += " Remove .item(), boolean indexing and branches on values from the network."
            warn(message)
        else:
            if len(self._graphs) == _MOST_GRAPHS:
                warn(
                    f"Batches came in {_MOST_GRAPHS} shapes, or the network's settings changed. Others run without a "
                    "CUDA graph; pad to one shape."
                )
