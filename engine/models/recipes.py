"""Recipe presets as precisions: `int4-sym` is a backend's int4, made another way."""

from collections.abc import Mapping

from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.backends.registry import provider_of
from tokenpace.engine.core.devices import DeviceTraits
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.target import Target
from tokenpace.engine.presets import Presets, RecipePreset


def recipe_precisions(traits: DeviceTraits, recipes: Mapping[str, RecipePreset]) -> list[Precision]:
    """Those that the device can follow."""
    varied = ((traits.precision(name), recipe) for name, recipe in recipes.items())
    return [provider_of(traits.name).follow_recipe(precision, recipe) for precision, recipe in varied if precision]


def with_recipe(target: Target, presets: Presets) -> Precision:
    return provider_of(target.device).follow_recipe(precision_of(target), presets.recipe(target.precision))
