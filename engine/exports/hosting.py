"""Visitors and what they may do."""

from tokenpace.engine.hosting.configuration import Hosting, read_hosting
from tokenpace.engine.hosting.limits import Busy, Caller, Limits, Rate
from tokenpace.engine.hosting.policy import Policy
from tokenpace.engine.hosting.redaction import hide_paths
from tokenpace.engine.hosting.served import NotOffered, NotReady, ServedTargets
from tokenpace.engine.hosting.visitor import Visitor
