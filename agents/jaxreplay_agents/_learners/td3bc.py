"""TD3 with behaviour cloning (Fujimoto and Gu, 2021)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.observations import Shape, flatten
from jaxreplay_agents._base.scaling import feature_scales
from jaxreplay_agents._base.trees import tree_index, tree_where
from jaxreplay_agents._learners.actor_critic import ActorCritic, ActorCriticState, imitation_loss
from jaxreplay_agents._learners.networks import ACTOR, default_actor
from jaxreplay_agents._learners.recipe import AgentSpec, Recipe, slower_on_images
from jaxreplay_agents._learners.transitions import StepsOrTransitions

_NOISE_CLIP = 0.5
_ACTOR_PERIOD = 2
_COVERAGE_ROWS = 4096  # Each row's nearest neighbour is sought among this many.


def smoothed(action: Array, noise: Array) -> Array:
    """Returns a unit action moved a little, so that no target rests on a narrow peak of value."""
    return jnp.clip(action + jnp.clip(noise, -_NOISE_CLIP, _NOISE_CLIP), -1, 1)


def actor_losses(q: Array, action: Array, logged: Array, bc_weight: ArrayLike) -> Array:
    """Returns each row's loss.

    Values count as shares of their mean size, so rewards need no scaling.
    """
    size = jax.lax.stop_gradient(jnp.abs(q).mean()) + 1e-6
    return bc_weight * jax.vmap(imitation_loss)(action, logged) - q / size


@pytree_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3BC(ActorCritic):
    """An actor that climbs a critic's values while it stays near the logged actions.

    Two critics learn from the lower of their targets' values. The actor learns at every second
    update.

    Attributes:
        network: The `Actor`. The critics take their widths from it.
        learning_rate: Adam's step size at the start of the run.
        final_learning_rate: The step size at its end, reached along a straight line.
        gamma: The discount of a `Step`. A `Transition` brings its own, as for `DQN`.
        target_rate: The share of the way to its network that a target moves per update.
        optimizer: Any optax transformation, in place of Adam and both learning rates.
        anchor_weight: After `warm_start`, the pull towards the policy that it started from. It
            fades as the run goes. Without it, untrained critics mislead the actor.
        bc_weight: The pull towards the logged actions: 1 / alpha in the paper. 0 is plain TD3.
        target_noise: The deviation of the noise on a target's action, in half ranges.
    """

    bc_weight: ArrayLike = 0.4
    target_noise: ArrayLike = 0.2

    _actor_has_target = True

    def learn(
        self,
        state: ActorCriticState,
        key: Array,
        data: StepsOrTransitions,
        weights: Array,
        progress: ArrayLike,
    ) -> tuple[ActorCriticState, Array, Array]:
        """Makes one update on a batch.

        Returns the new state, the critics' loss, and each row's absolute TD error.
        """
        data = self._transitions(data)
        noise = jax.random.normal(key, data.action.shape) * self.target_noise
        next_action = smoothed(self._unit_actions(state.actor.target_params, data.next_obs), noise)
        next_q = self._twin_values(state.critics.target_params, data.next_obs, next_action)
        critics, loss, priorities = self._fit_critics(
            state.critics, data, next_q.min(axis=1), weights, progress
        )

        def anchored_losses(params: Params) -> Array:
            losses = self._actor_losses(critics.params, data, params)
            return self._add_anchor_loss(losses, state, params, data.obs, progress)

        actor = self._fit(state.actor, anchored_losses, weights, progress)
        is_due = critics.optimizer.count % _ACTOR_PERIOD == 0
        actor = tree_where(is_due, actor, state.actor)
        return state._replace(actor=actor, critics=critics), loss, priorities

    def measure(
        self, state: ActorCriticState, key: Array, data: StepsOrTransitions, weights: Array
    ) -> dict[str, Array]:
        """Returns figures to log, by name: a batch's mean `q_value`, and the `actor_loss`."""
        data = self._transitions(data)
        losses = self._actor_losses(state.critics.params, data, state.params)
        return {
            "q_value": self._mean_q(state, data, weights),
            "actor_loss": jnp.average(losses, weights=weights),
        }

    def _actor_losses(self, critic_params: Params, data: jxr.Transition, params: Params) -> Array:
        first_critic = tree_index(critic_params, 0)
        action = self._unit_actions(params, data.obs)
        q = self._value(first_critic, data.obs, action)
        return actor_losses(q, action, data.action, self.bc_weight)


def _online_recipe(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = TD3BC(default_actor(obs_shape, actions), bc_weight=0.0)
    return Recipe("TD3", slower_on_images(agent), steps=400_000)


def _offline_recipe(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = TD3BC(default_actor(obs_shape, actions))
    return Recipe("TD3+BC", slower_on_images(agent), steps=20_000, batch_size=128)


def action_coverage(steps: jxr.Step, actions: Bounds) -> float:
    """Returns how widely a log tries actions in like states.

    That is 0 if it repeats one action, and 1 if it varies them as widely as chance. Like states are
    nearest neighbours, or consecutive steps. The lower estimate counts, and the least varied part
    of an action, since trusting a narrow log too far is the worse mistake.
    """
    unit = np.asarray(actions.to_unit(steps.action))
    if len(unit) < 2:
        return 0.0
    rows = np.linspace(0, len(unit) - 1, min(len(unit), _COVERAGE_ROWS)).astype(int)
    neighbours = rows[_nearest_neighbours(tree_index(steps.obs, rows))]
    among_neighbours = _coverage(unit[rows] - unit[neighbours])
    among_consecutive = _coverage(np.diff(unit, axis=0))
    return min(1.0, among_neighbours, among_consecutive)


def _nearest_neighbours(obs: Observation) -> np.ndarray:
    """Returns the index of the nearest other observation to each, after standardizing them."""
    x = np.asarray(flatten(obs))
    x = (x - x.mean(axis=0)) / feature_scales(x.mean(axis=0), x.std(axis=0))
    distances = np.sum(x**2, axis=1) - 2 * x @ x.T  # Each row lacks a constant term.
    np.fill_diagonal(distances, np.inf)
    return distances.argmin(axis=1)


def _coverage(differences: np.ndarray) -> float:
    """Returns the mean square of the least varied part, as a share of that of random actions."""
    # Two uniform draws from -1 to 1 differ by a mean square of 2 / 3.
    return float(np.mean(differences**2, axis=0).min()) * 3 / 2


def _settings_for_log(steps: jxr.Step, actions: Bounds) -> dict[str, float]:
    """Returns a `bc_weight` that is the lower, the more widely the log tries actions.

    The critic can be trusted where actions were tried. Elsewhere the actor must imitate.
    """
    return {"bc_weight": round(0.4 - 0.38 * action_coverage(steps, actions), 3)}


SPEC = AgentSpec(
    "td3bc",
    TD3BC,
    (ACTOR,),
    {"train": _online_recipe, "offline": _offline_recipe},
    settings_for_log=_settings_for_log,
)
TD3_SPEC = AgentSpec("td3", TD3BC, (ACTOR,), {"train": _online_recipe})
