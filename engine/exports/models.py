"""Models, presets and the servers that run them."""

from tokenpace.engine.models.inventory import StoredModel, check_destination
from tokenpace.engine.models.placement import Option
from tokenpace.engine.presets import ModelPreset, Preset, Presets, SamplingPreset, TemplatePreset
from tokenpace.engine.serving.manager import ModelCheck
from tokenpace.engine.serving.pool import Resident
from tokenpace.engine.serving.remote.discovery import FoundServer
