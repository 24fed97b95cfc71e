"""Publishing to a Space."""

from tokenpace.engine.hosting.space import publish
from tokenpace.engine.hosting.space.contents import OWN_PRESETS, SpaceContents, size_of, write_out
from tokenpace.engine.hosting.space.hardware import BASIC, Hardware
from tokenpace.engine.hosting.space.publish import BUCKET_PATH, Existing, Space
