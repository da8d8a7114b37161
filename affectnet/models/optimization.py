"""The length of the learning rate schedule, and the optimizer's parameter groups for stacked networks."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Self

from torch import Tensor

from affectnet.callbacks.learning_rate import GROUP_INDEX_KEY, MEMBER_INDEX_KEY
from affectnet.data.spec import FeatureSlice
from affectnet.data.validation import ValidatedCorpus, uses_within_speaker_training
from affectnet.models.stacked.network import StackedNetwork
from affectnet.models.stacked.state_schema import get_member_index, to_stored_key

# The epoch limit of a fit whose Trainer has no max_epochs.
DEFAULT_MAX_EPOCHS = 100

# decay_epochs=auto aims at this number of steps, within the two bounds on the number of epochs.
AUTO_STEP_COUNT = 160
MIN_AUTO_EPOCHS = 12
MAX_AUTO_EPOCHS = 80
# Adam moves each weight by about the same amount per step, so a model with few input columns needs more steps.
MAX_NARROW_INPUT_WIDTH = 256
AUTO_STEP_COUNT_FOR_NARROW_INPUT = 350
# Below this learning rate, a model does not converge within the automatic schedule.
MIN_AUTO_LEARNING_RATE = 1e-3


class EpochSpec(NamedTuple):
    """The properties of one target's training epochs that determine the length of its schedule."""

    step_count: int
    is_within_speakers: bool

    @classmethod
    def from_corpus(cls, corpus: ValidatedCorpus, target_name: str) -> Self:
        _, step_count = corpus.get_batch_size_and_steps(target_name)
        return cls(step_count, uses_within_speaker_training(corpus, target_name))


def supports_auto_decay(settings: Mapping[str, Any]) -> bool:
    """Return whether the short automatic schedule is known to suffice for the hyperparameters ``settings``."""
    has_default_network = settings["fusion"] == "project" and settings["head"] == "linear"
    has_default_optimizer = settings["optimizer"] is None and settings["lr_scheduler"] is None
    return (
        has_default_network
        and has_default_optimizer
        and settings["learning_rate"] >= MIN_AUTO_LEARNING_RATE
        and settings["patience"] is not None
    )


def resolve_decay_epochs(
    settings: Mapping[str, Any],
    epoch_spec: EpochSpec,
    feature_slices: Sequence[FeatureSlice],
    max_epochs: int | None = None,
) -> int | None:
    """Resolve ``model.decay_epochs`` for one model.

    Args:
        settings: The model's hyperparameters.
        epoch_spec: The training epochs of the model's target.
        feature_slices: The model's input features.
        max_epochs: The requested ``trainer.max_epochs``. A value above the automatic length extends the schedule.

    Returns:
        The number of epochs over which the learning rate decays to zero, or None without linear decay.
    """
    if settings["decay_epochs"] != "auto":
        return settings["decay_epochs"]
    if not supports_auto_decay(settings):
        return None
    input_width = sum(feature_slice.width for feature_slice in feature_slices)
    step_count = AUTO_STEP_COUNT if input_width > MAX_NARROW_INPUT_WIDTH else AUTO_STEP_COUNT_FOR_NARROW_INPUT
    epoch_count = max(round(step_count / epoch_spec.step_count), MIN_AUTO_EPOCHS)
    if epoch_spec.is_within_speakers:  # Speaker normalisation and label smoothing slow down convergence.
        epoch_count *= 2
    return max(min(epoch_count, MAX_AUTO_EPOCHS), max_epochs or 0)


class MemberParameterGroups:
    """The parameter groups of one element-wise optimizer, which then acts as an independent optimizer per member.

    Where the members of a network need different learning rates or weight decays, the groups hold views of the stacked
    parameters. Autograd does not write to the views, so ``bind_gradients`` must follow each backward pass.

    Args:
        networks: The network of each model group.
        rates_and_decays: The learning rate and weight decay: one pair for all models of a group, or one per model.
        schedule_keys: A key per network. Networks with equal keys follow the same schedule, and share groups.
        per_member: Give each member separate groups.

    Attributes:
        param_groups: The first argument of the optimizer. Weight decay applies only to weight matrices.
    """

    def __init__(
        self,
        networks: Sequence[StackedNetwork],
        rates_and_decays: Sequence[tuple[float, float]],
        schedule_keys: Sequence[Hashable],
        per_member: bool = False,
    ) -> None:
        self._views: list[tuple[Tensor, Tensor, slice]] = []
        group_pairs: dict[Hashable, tuple[dict[str, Any], dict[str, Any]]] = {}
        for network_index, network in enumerate(networks):
            for members, learning_rate, weight_decay in _split_members(network, rates_and_decays, per_member):
                options = {"lr": learning_rate, GROUP_INDEX_KEY: schedule_keys.index(schedule_keys[network_index])}
                if per_member:
                    options |= {GROUP_INDEX_KEY: network_index, MEMBER_INDEX_KEY: members.start}
                decayed_group, undecayed_group = group_pairs.setdefault(
                    (*options.values(), weight_decay),
                    (
                        {"params": [], "weight_decay": weight_decay, **options},
                        {"params": [], "weight_decay": 0.0, **options},
                    ),
                )
                for parameter, is_matrix in self._select_parameters(network, members):
                    (decayed_group if is_matrix else undecayed_group)["params"].append(parameter)
        self.param_groups = [param_group for pair in group_pairs.values() for param_group in pair]

    def _select_parameters(self, network: StackedNetwork, members: slice) -> Iterator[tuple[Tensor, bool]]:
        """Yield each parameter of ``members``, or a view of it, and whether it is a weight matrix."""
        for name, parameter in network.named_parameters():
            member = get_member_index(to_stored_key(name))
            if member is not None:
                if members.start <= member < members.stop:
                    yield parameter, parameter.ndim >= 2
            elif members.stop - members.start == len(parameter):
                yield parameter, parameter.ndim == 3
            else:
                view = parameter.detach()[members]
                self._views.append((view, parameter, members))
                yield view, parameter.ndim == 3

    def bind_gradients(self) -> None:
        """Point the gradient of each view at the corresponding slice of its parameter's gradient."""
        for view, parameter, members in self._views:
            view.grad = None if parameter.grad is None else parameter.grad[members]

    def clear_gradients(self) -> None:
        """Reset the gradients of the parameters behind the views, which ``Optimizer.zero_grad`` does not reach."""
        for _, parameter, _ in self._views:
            parameter.grad = None


def _split_members(
    network: StackedNetwork, rates_and_decays: Sequence[tuple[float, float]], per_member: bool
) -> Iterator[tuple[slice, float, float]]:
    """Yield ranges of consecutive members that can share a parameter group, with their learning rate and decay."""
    members_per_entry = network.member_count // len(rates_and_decays)
    start = 0
    for (learning_rate, weight_decay), entries in groupby(rates_and_decays):
        stop = start + len(list(entries)) * members_per_entry
        range_size = 1 if per_member else stop - start
        for first_member in range(start, stop, range_size):
            yield slice(first_member, first_member + range_size), learning_rate, weight_decay
        start = stop
