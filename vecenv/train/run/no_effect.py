"""Which settings have no effect on a run, as can be told only once it is built."""

from collections.abc import Iterator

from gymnasium import spaces

from vecenv.config.no_effect import Reason
from vecenv.rows.nodes import TextLeaf
from vecenv.train.model.features import MIN_IMAGE_SIDE
from vecenv.train.model.kinds import MIN_BOARD_SIDE, keys_of_planes
from vecenv.train.run.session import Session


def reasons_of(session: Session, has_saved_weights: bool) -> Iterator[Reason]:
    yield from _of_the_spaces(session)
    config = session.config
    if has_saved_weights:
        yield "forget_bias", "the weights come from a checkpoint"
    is_trained = not any(trainer.network.value_scale.is_untrained for trainer in session.trainers)
    if has_saved_weights and is_trained:
        for name in ("value_init", "scale_rare_ids"):
            yield name, "it applies at a network's first update, and this one is already trained"
    if session.resumed:
        for name in ("init_from", "demos", "clone_epochs"):
            yield name, "a resumed run keeps its own weights"
    if 2 * session.progress.step >= config.total_timesteps > 0:
        for name in ("exploration_bonus", "episodic_bonus"):
            yield name, "the bonus ends halfway to total_timesteps, and the run is past that"


def _of_the_spaces(session: Session) -> Iterator[Reason]:
    """With teams, a setting has an effect if it has one for any team."""
    policies = session.policies
    features = [policy.features for policy in policies]
    layouts = [own.layout for own in features] + [policy.actions.layout for policy in policies]
    strings = [leaf for layout in layouts for leaf in layout.leaves if isinstance(leaf, TextLeaf)]
    if all(isinstance(leaf.space, spaces.Text) for leaf in strings):
        yield "text_bytes", "no observation is a string whose space states no length"
    if not any(own.layout.varies for own in features):
        yield "max_items", "no observation is a Sequence or a Graph"
    if all(own.layout.varies for own in features):
        for name in ("center_images", "scale_rare_ids"):
            yield name, "the observations vary in size, and their encoder does not apply it"
    kinds = [kind for own in features if not own.layout.varies for kind in own.kinds.values()]
    if not any(kind.startswith("image") for kind in kinds):
        yield "center_images", "no observation is read as an image"
    if not any(keys_of_planes(own.layout, session.config) for own in features):
        yield (
            "convolve_boards",
            "it is for integer 0s and 1s that encoders does not name, with 3 or 4 axes and "
            f"a shorter side of {MIN_BOARD_SIDE} to {MIN_IMAGE_SIDE - 1}",
        )
    fixed = (policy.description for policy in policies if not policy.features.layout.varies)
    encoders = (encoder for description in fixed for encoder in description.encoders)
    if not any(policy.description.has_conditioning for policy in policies):
        yield (
            "condition_on_text",
            "it needs the actor to read both a text and a grid, in observations of a fixed size",
        )
    if not any(encoder.table and encoder.kind != "category" for encoder in encoders):
        yield (
            "scale_rare_ids",
            "no grid, text or board has its ids embedded. A board of 0s and 1s has none",
        )
